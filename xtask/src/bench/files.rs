//! Compares `trace --read` with `tcpdump -nr` on a capture of healthy traffic.

use std::{
    fs::File,
    io::{BufWriter, Write},
    path::PathBuf,
    process::Stdio,
    time::Instant,
};

use etherparse::PacketBuilder;

use super::figures::{Goal, Series};
use crate::lab::{Lab, clients, sandbox, scenarios::scenarios, usage, whydns::binary};

scenarios! {
    bench_files: V4, Bench;
}

const QUERIES: u32 = 1_000_000;

/// Writes a pcap of 250 clients that ask 10,000 queries a second, with CoreDNS's own replies.
fn write_capture(lab: &Lab, queries: u32, out: impl Write) {
    let socket = lab.pod.load_socket(lab.service);
    let exchange = |n| {
        let query = clients::query(0, &format!("private-{n}.load.svc.cluster.local"));
        let mut reply = vec![0; 512];
        let len = socket.send(&query).and_then(|_| socket.recv(&mut reply)).unwrap();
        reply.truncate(len);
        [query, reply]
    };
    let mut exchanges: Vec<_> = (0..1000).map(exchange).collect();
    let mut out = BufWriter::with_capacity(1 << 20, out);
    let mut frame = Vec::new();
    // The file header holds the magic number, version 2.4, two unused fields, the snap length and
    // Ethernet's link type.
    let header = [0xa1b2_c3d4_u32, 4 << 16 | 2, 0, 0, 65_535, 1];
    out.write_all(header.map(u32::to_le_bytes).as_flattened()).unwrap();
    for n in 0..queries {
        let mut from = ([10, 0, 1, (n % 250) as u8], 32_768 + (n % 28_001) as u16);
        let mut to = ([172, 20, 0, 10], 53);
        for (message, delay) in exchanges[n as usize % 1000].iter_mut().zip([0, 80]) {
            message[..2].copy_from_slice(&(n as u16).to_be_bytes());
            frame.clear();
            let builder = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4(from.0, to.0, 64);
            builder.udp(from.1, to.1).write(&mut frame, message).unwrap();
            let len = frame.len() as u32;
            // A record's header holds seconds, microseconds, the captured length and the real
            // length.
            let record = [1_800_000_000 + n / 10_000, n % 10_000 * 100 + delay, len, len];
            out.write_all(record.map(u32::to_le_bytes).as_flattened()).unwrap();
            out.write_all(&frame).unwrap();
            std::mem::swap(&mut from, &mut to);
        }
    }
    out.flush().unwrap();
}

fn bench_files(lab: &Lab) {
    let path = PathBuf::from(sandbox::SCRATCH).join("million.pcap");
    write_capture(lab, QUERIES, File::create(&path).unwrap());
    let whydns = format!("{} trace --cluster-dns {} --read", binary(), lab.service);
    let file = path.display();
    let readers = [
        ("tcpdump -nr", format!("tcpdump -nr {file}")),
        ("--failures", format!("{whydns} {file} --failures")),
        ("every record as text", format!("{whydns} {file}")),
        ("every record as JSON", format!("{whydns} {file} -o json")),
    ];
    let summary = lab.node.run(&readers[1].1);
    assert!(summary.ends_with(&format!("{QUERIES} queries: {QUERIES} ok\n")), "{summary}");
    let mut times: [Series; 4] = Default::default();
    for _ in 0..3 {
        for ((_, line), times) in readers.iter().zip(&mut times) {
            let started = Instant::now();
            let mut reader = lab.node.command(line);
            assert!(reader.stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap().success());
            times.push(started.elapsed().as_secs_f64());
        }
    }
    for ((what, _), seconds) in readers.iter().zip(&times) {
        seconds.show(&format!("{what}: seconds"));
    }
    for (reader, least) in [(1, 3.0), (2, 1.0), (3, 1.0)] {
        let what = format!("{}: times as fast as tcpdump", readers[reader].0);
        times[0].over(&times[reader]).judge(&what, Goal::AtLeast(least));
    }

    // The captures go through a pipe, because the larger one is over 2 GiB.
    let peak_memory = |queries| {
        let mut reader = lab.node.command(&format!("{whydns} -"));
        let mut reader = reader.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
        let mut input = reader.stdin.take().unwrap();
        write_capture(lab, queries, &mut input);
        usage::await_rest(reader.id());
        let peak = Series::from(usage::peak(reader.id()).unwrap());
        drop(input);
        assert!(reader.wait().unwrap().success());
        peak.show(&format!("{queries} queries: MiB resident at most"));
        peak
    };
    let small = peak_memory(QUERIES);
    let large = peak_memory(QUERIES * 10);
    large.over(&small).judge("memory at ten times the size", Goal::AtMost(1.1));
}
