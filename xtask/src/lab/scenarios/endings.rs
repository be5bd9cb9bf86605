//! Tests that the agent stays alive whatever its clients do, and that commands end when they should.

use std::{fs, net::TcpStream, path::Path, process::Stdio};

use nix::sys::signal::Signal;
use serde_json::json;

use super::{crashes::attached, scenarios};
use crate::{
    lab::{
        Lab,
        sandbox::SCRATCH,
        terminal::Terminal,
        wait_for, wait_until,
        whydns::{Process, Trace, binary},
    },
    process::send_signal,
};

scenarios! {
    idle_connections_do_not_fail_the_health_check: V4, Tools;
    one_signal_ends_a_trace_whose_reader_has_stalled: V4, Tools;
    a_full_disk_ends_a_trace_at_once: V4, Tools;
    top_ends_with_its_terminal: V4, Tools;
}

fn idle_connections_do_not_fail_the_health_check(lab: &Lab) {
    let agent = lab.agent("");
    let connect = |_| TcpStream::connect((lab.node.ip, 9653)).unwrap();
    for _ in 0..3 {
        let _idle: Vec<_> = lab.pod.within(|| (0..200).map(connect).collect());
        assert_eq!(lab.node.stdout_of("curl --silent --max-time 4 127.0.0.1:9653/healthz"), "ok\n");
        assert!(agent.descriptors().iter().filter(|it| it.starts_with("socket:")).count() < 100);
    }
    agent.stop();
}

fn one_signal_ends_a_trace_whose_reader_has_stalled(lab: &Lab) {
    let file = format!("{SCRATCH}/stalled.pcapng");
    let mut command = lab.node.whydns(&format!("trace -o json --pcap {file}"));
    let mut trace = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    wait_until("the trace to begin", || fs::metadata(&file).is_ok_and(|file| file.len() > 0));
    assert_eq!(lab.dnsperf("-n 1 -Q 5000").answered, 10_000);
    send_signal(trace.id(), Signal::SIGTERM).unwrap();
    assert!(wait_for("the trace to end", || trace.try_wait().unwrap()).success());
    let errors = std::io::read_to_string(trace.stderr.take().unwrap()).unwrap();
    assert!(errors.contains("has stalled"), "{errors}");
    assert_eq!(attached(lab), (0, 0));
    // The file is whole, and has the queries that came before the stall.
    let saved = Trace::start(&lab.node, &format!("trace --read {file}"));
    assert!(saved.process.expect(json!({"type": "summary"}))["verdicts"]["ok"].as_u64() > Some(50));
}

fn a_full_disk_ends_a_trace_at_once(lab: &Lab) {
    let disk = format!("{SCRATCH}/small");
    lab.node.run(&format!("sh -c 'mkdir {disk} && mount -t tmpfs -o size=16k tmpfs {disk}'"));
    let mut trace =
        Process::spawn(&mut lab.node.whydns(&format!("trace --pcap {disk}/full.pcapng")));
    trace.expect(json!("~Tracing DNS"));
    assert_eq!(lab.pod.ask(lab.service, 100), 100);
    trace.expect(json!("~cannot write the pcapng file: "));
    trace.expect(json!("~No space left on device"));
    assert_eq!(trace.wait().code(), Some(2));
}

fn top_ends_with_its_terminal(lab: &Lab) {
    // In a session of its own it gets no SIGHUP, as when it runs under sudo or `kubectl exec`.
    let pid_file = format!("{SCRATCH}/top.pid");
    let line = format!("setsid --wait sh -c \"echo \\$\\$ > {pid_file}; exec {} top\"", binary());
    let terminal = Terminal::start(&lab.node, &line);
    terminal.shows(&["whydns on node-a"]);
    let stat = Path::new("/proc").join(fs::read_to_string(pid_file).unwrap().trim()).join("stat");
    terminal.close();
    wait_until("top to end", || {
        fs::read_to_string(&stat).map_or(true, |stat| stat.contains(") Z "))
    });
    assert_eq!(attached(lab), (0, 0));
}
