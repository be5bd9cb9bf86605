//! Starts `whydns agent`, and reads its metrics and the kernel resources that it holds.

use std::{
    collections::BTreeSet,
    fs,
    io::{Read, Write},
    net::TcpStream,
    ops::Deref,
    process::Command,
};

use aya::maps::{HashMap, Map, MapData, MapInfo};
use nix::sys::signal::Signal;
use serde_json::json;

use super::{Lab, host::Host, metrics, sandbox, wait_until, whydns::Process};

/// A running `whydns agent`.
pub struct Agent<'a> {
    pub process: Process,
    node: &'a Host,
}

impl Deref for Agent<'_> {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl Lab {
    /// Starts an agent on the node under test, without Kubernetes.
    pub fn agent(&self, flags: &str) -> Agent<'_> {
        let arguments = format!("agent --cluster-dns {} {flags}", self.service);
        Agent::start(&self.node, &mut self.node.whydns(&arguments))
    }
}

impl<'a> Agent<'a> {
    /// Starts `command`, which must run an agent on `node`, and waits until it is capturing.
    pub fn start(node: &'a Host, command: &mut Command) -> Self {
        let process = Process::spawn(command.env("HOME", sandbox::SCRATCH));
        process.expect(json!("~is capturing"));
        Self { process, node }
    }

    fn scrape(&self) -> String {
        let mut stream = self.node.within(|| TcpStream::connect("127.0.0.1:9653")).unwrap();
        let mut response = String::new();
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_string(&mut response).unwrap();
        assert!(response.contains(" 200 OK"), "{response}");
        response
    }

    /// Scrapes the agent, and returns each series with its value.
    pub fn series(&self) -> Vec<(String, f64)> {
        metrics::series(&self.scrape()).map(|(name, value)| (name.to_owned(), value)).collect()
    }

    /// Scrapes the agent, and sums the series that contain every word of `words`.
    pub fn metric(&self, words: &str) -> u64 {
        metrics::sum(&self.scrape(), words)
    }

    #[track_caller]
    pub fn await_metric(&self, words: &str, value: u64) {
        wait_until(&format!("{words} to be {value}"), || self.metric(words) == value);
    }

    /// Returns what each of the agent's file descriptors refers to.
    pub fn descriptors(&self) -> Vec<String> {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().flatten();
        let targets = entries.filter_map(|entry| fs::read_link(entry.path()).ok());
        targets.map(|target| target.display().to_string()).collect()
    }

    /// Returns the IDs of the kernel programs that the agent holds.
    pub fn programs(&self) -> BTreeSet<u64> {
        self.fd_infos().iter().filter_map(|info| number_after(info, "prog_id:")).collect()
    }

    /// Returns the bytes that the kernel has given to the agent's maps.
    pub fn map_memory(&self) -> u64 {
        let size =
            |info: &String| number_after(info, "map_id:").zip(number_after(info, "memlock:"));
        let maps: BTreeSet<_> = self.fd_infos().iter().filter_map(size).collect();
        maps.iter().map(|(_, bytes)| bytes).sum()
    }

    /// Counts the entries of the kernel map `SHARES`, which holds each pod's share of the ring.
    pub fn shares(&self) -> usize {
        let fd_infos = self.fd_infos();
        let mut ids = fd_infos.iter().filter_map(|info| number_after(info, "map_id:"));
        let named =
            |&id: &u64| MapInfo::from_id(id as u32).is_ok_and(|map| map.name() == b"SHARES");
        let map = Map::HashMap(MapData::from_id(ids.find(named).unwrap() as u32).unwrap());
        HashMap::<_, u32, [u64; 2]>::try_from(map).unwrap().keys().count()
    }

    /// Returns the text of `fdinfo` for each of the agent's file descriptors.
    fn fd_infos(&self) -> Vec<String> {
        let entries = fs::read_dir(format!("/proc/{}/fdinfo", self.pid())).unwrap().flatten();
        entries.filter_map(|entry| fs::read_to_string(entry.path()).ok()).collect()
    }

    /// Stops the agent, and checks that it exits with success.
    #[track_caller]
    pub fn stop(mut self) {
        self.signal(Signal::SIGTERM);
        assert_eq!(self.process.wait().code(), Some(0));
    }
}

/// Returns the whole number that follows `label` in `text`.
pub fn number_after(text: &str, label: &str) -> Option<u64> {
    let (_, rest) = text.split_once(label)?;
    let word = rest.split([' ', '\t', '\n', '.']).find(|word| !word.is_empty())?;
    word.parse().ok()
}
