//! Tests the reading and writing of capture files against tcpdump and tshark.

use std::{fs, path::PathBuf};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::scenarios;
use crate::lab::{
    Lab,
    pattern::assert_fits,
    sandbox::{self, SCRATCH},
    servers::{BIG, DB},
    terminal::Terminal,
    whydns::{Process, assert_refused, binary},
};

scenarios! {
    public_captures_are_read_as_tshark_reads_them: V4, Tools;
    captures_of_any_interface_give_one_record_a_query: EACH, Tools;
    wrapped_files_are_read_and_damaged_ones_reported: V4, Tools;
    a_written_pcapng_holds_every_query_and_verdict: EACH, Tools, quick(v4);
}

/// Returns the query records in `output`, in the order in which the queries were sent. whydns
/// prints them in the order in which they end.
fn queries(output: &[u8]) -> Vec<Value> {
    let text = String::from_utf8_lossy(output);
    let records = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let mut queries: Vec<_> = records.filter(|record| record["type"] == "query").collect();
    queries.sort_by_key(|query| (query["time"].to_string(), query["id"].as_u64()));
    queries
}

/// Has whydns read a capture file, and returns the query records.
fn read_capture(lab: &Lab, path: &str) -> Vec<Value> {
    queries(lab.node.run(&format!("{} trace --read '{path}' -o json", binary())).as_bytes())
}

/// Has tshark read a capture file, and returns a row of fields for each packet.
fn tshark(lab: &Lab, path: &str, arguments: &str) -> Vec<String> {
    lab.node
        .run(&format!("tshark -n -r '{path}' -T fields {arguments}"))
        .lines()
        .map(String::from)
        .collect()
}

/// Reads captures from other projects' test suites. They are not part of this repository, and the
/// scenario fails without them.
fn public_captures_are_read_as_tshark_reads_them(lab: &Lab) {
    let folder = PathBuf::from(std::env::var("LAB_CAPTURES").unwrap());
    let expected = fs::read_to_string(folder.join("expected.tsv")).unwrap_or_else(|_| {
        panic!("no public captures in {}; WHYDNS_CAPTURES names their folder", folder.display())
    });
    // tshark gives numbers, and these tables are independent of whydns's own.
    let types = [(1, "A"), (2, "NS"), (6, "SOA"), (12, "PTR"), (28, "AAAA"), (44, "SSHFP")];
    let codes = [(0, "NOERROR"), (3, "NXDOMAIN"), (16, "BADVERS"), (23, "BADCOOKIE")];
    let name = |table: &[(u32, &'static str)], number: u32| {
        table.iter().find(|(known, _)| *known == number).unwrap_or_else(|| panic!("{number}?")).1
    };
    let mut files = 0;
    let mut total = 0;
    for row in expected.lines().skip(1) {
        let [file, count, answered, _] = row.split('\t').collect::<Vec<_>>()[..] else {
            panic!("bad row {row}")
        };
        let path = folder.join(file).display().to_string();
        let records = read_capture(lab, &path);
        let with_reply = records.iter().filter(|record| !record["rcode"].is_null()).count();
        assert_eq!(
            [records.len().to_string(), with_reply.to_string()],
            [count, answered],
            "{file}"
        );

        let text = |value: &Value| value.as_str().unwrap().to_owned();
        // tshark does not escape a dot within a label.
        let mut ours: Vec<_> = records
            .iter()
            .map(|record| {
                (
                    record["id"].as_u64().unwrap() as u32,
                    text(&record["name"]).replace("\\.", "."),
                    text(&record["qtype"]),
                    text(&record["rcode"]),
                )
            })
            .collect();
        let fields = "-Y 'dns.flags.response == 1 && !icmp' -e dns.id -e dns.qry.name -e dns.qry.type -e dns.flags.rcode -e dns.resp.ext_rcode";
        let reply = |row: &String| {
            let [id, qname, qtype, rcode, upper] = row.split('\t').collect::<Vec<_>>()[..] else {
                panic!("bad row {row}")
            };
            let hex =
                |text: &str| u32::from_str_radix(text.trim_start_matches("0x"), 16).unwrap_or(0);
            let rcode = name(&codes, hex(upper) << 4 | rcode.parse::<u32>().unwrap());
            (
                hex(id),
                format!("{}.", qname.replace("<Root>", "").to_lowercase()),
                name(&types, qtype.parse().unwrap()).to_owned(),
                rcode.to_owned(),
            )
        };
        let mut theirs: Vec<_> = tshark(lab, &path, fields).iter().map(reply).collect();
        ours.sort();
        theirs.sort();
        assert_eq!(ours, theirs, "{file}");
        files += 1;
        total += records.len();
    }
    assert!(files > 0);
    println!("measured: {total} queries in {files} files agree with tshark");
}

/// Records some traffic with tcpdump on the node: UDP, TCP, and one query that is never answered.
/// Each of `captures` is a file's name and tcpdump's flags for it.
fn record_traffic(lab: &Lab, captures: &[(&str, &str)]) {
    let start = |(name, flags): &(&str, &str)| {
        let line = format!(
            "tcpdump -Z root -n --immediate-mode -s 9000 -B 16384 -U -l --print {flags} -w {SCRATCH}/{name} port 53"
        );
        let tcpdump = Process::spawn(&mut lab.node.command(&line));
        tcpdump.expect(json!("~listening on"));
        tcpdump
    };
    let running: Vec<_> = captures.iter().map(start).collect();
    assert!(lab.pod.resolves(DB) && lab.pod.dig(&format!("+tcp {BIG} TXT")).contains("ANSWER: 14"));
    let nobody = lab.family.ip(250, 10);
    assert_eq!(lab.pod.ask(nobody, 1), 0);
    for mut tcpdump in running {
        tcpdump.expect(json!(super::containing(nobody)));
        tcpdump.signal(Signal::SIGINT);
        tcpdump.wait();
    }
}

fn captures_of_any_interface_give_one_record_a_query(lab: &Lab) {
    lab.node.nft("add rule inet proxy postrouting oifname eth0 masquerade fully-random");
    let snapped = format!("-i any -s {}", lab.family.pick(125, 145));
    let captures =
        [("sll2", "-i any -y LINUX_SLL2"), ("sll", "-i any -y LINUX_SLL"), ("snapped", &snapped)];
    // Other captures make the kernel copy and free packets, which must not look like drops.
    let live = lab.trace();
    record_traffic(lab, &captures);
    live.queries(3, json!({"verdict": "ok"}));
    for (name, _) in captures {
        let records = read_capture(lab, &format!("{SCRATCH}/{name}"));
        assert_eq!(records.len(), 4, "{name}: {records:#?}");
        for record in &records[..3] {
            let expected = json!({"verdict": "ok", "attempts": 1, "client": {"ip": lab.pod.ip}, "nameserver": lab.service, "backend": {"ip": lab.dns.ip}});
            assert_fits(record, expected);
        }
        assert_fits(&records[2], json!({"transport": "tcp", "name": format!("{BIG}.")}));
        assert_fits(
            &records[3],
            json!({"verdict": "unanswered", "reason": "no_visibility", "attempts": 1}),
        );
    }
}

fn wrapped_files_are_read_and_damaged_ones_reported(lab: &Lab) {
    record_traffic(lab, &[("plain", "-i eth0")]);
    let shell = |script: &str| {
        lab.node
            .command("sh -c")
            .arg(format!(
                "cd {SCRATCH}; whydns() {{ {} trace -o json \"$@\"; }}; {script}",
                binary()
            ))
            .output()
            .unwrap()
    };
    let whole = queries(&shell("whydns --read plain").stdout);
    assert_eq!(whole.len(), 4);
    for script in [
        "gzip -c plain > gz && whydns --read gz",
        "editcap -F pcapng plain ng && whydns --read ng",
        "editcap -F nsecpcap plain ns && whydns --read - < ns",
        "gzip -c ng | whydns --read -",
    ] {
        let output = shell(script);
        assert!(
            output.status.success() && queries(&output.stdout) == whole,
            "{script}: {output:?}"
        );
    }
    for script in [
        "head -c -9 plain | whydns --read -",
        "head -c -9 ng | whydns --read -",
        "(head -c -9 plain | gzip; echo junk) | whydns --read -",
    ] {
        let output = shell(script);
        assert_eq!(
            (output.status.code(), &queries(&output.stdout)[..]),
            (Some(2), &whole[..3]),
            "{script}: {output:?}"
        );
        assert!(
            String::from_utf8_lossy(&output.stderr).contains("damaged after packet"),
            "{output:?}"
        );
    }
    assert!(shell("mkfifo idle && whydns --read idle --duration 100ms").status.success());
    let slowly = format!(
        "(cat plain; for _ in $(seq 99); do sleep 0.3; tail -c +25 plain; done) | {} trace --read - --failures",
        binary()
    );
    Terminal::start(&lab.node, &format!("cd {SCRATCH}; {slowly}")).shows(&["read 0 MiB"]);
    sandbox::file("text", "12:00:00 IP 10.0.0.1.53 > 10.0.0.2.999\n");
    assert_refused(&shell("whydns --read text"), "not a pcap or pcapng file");
    assert_refused(&shell("whydns --read - < /dev/null"), "it is empty");
    assert_refused(&shell("whydns --read missing"), "cannot read missing");
    assert_refused(&shell("editcap -F pcap -T ppp plain ppp && whydns --read ppp"), "link type 9");
    assert_refused(&shell("whydns --read plain --pcap ./plain"), "would overwrite");
}

fn a_written_pcapng_holds_every_query_and_verdict(lab: &Lab) {
    let path = format!("{SCRATCH}/out.pcapng");
    let trace = lab.trace_with(&format!("--pcap {path}"));
    assert!(lab.pod.dig(DB).contains("NOERROR"));
    for transport in ["+bufsize=4096", "+tcp"] {
        assert!(lab.pod.dig(&format!("{transport} {BIG} TXT")).contains("ANSWER: 14"));
    }
    lab.node.drop_forwarded_queries();
    assert_eq!(lab.pod.ask(lab.service, 1), 0);
    trace.queries(4, json!({}));
    let live = trace.found_only(&["dropped_on_node"]);
    assert!(live.iter().all(|record| record.get("packets").is_none()));

    let comment = |verdict| format!("interface={} verdict={verdict}", lab.pod.interface);
    let expected = [(DB, "ok"), (BIG, "ok"), (BIG, "ok"), (DB, "dropped_on_node/netfilter")]
        .map(|(name, verdict)| format!("{name}\t{}", comment(verdict)));
    assert_eq!(
        tshark(lab, &path, "-Y 'dns.flags.response == 0' -e dns.qry.name -e frame.comment"),
        expected
    );
    assert_eq!(
        tshark(lab, &path, "-Y 'dns.flags.response == 1' -e dns.count.answers"),
        ["1", "14", "14"]
    );
    let again = read_capture(lab, &path);
    assert_eq!(again.len(), 4);
    for (again, live) in again.iter().zip(&live) {
        assert_fits(
            again,
            json!({"id": live["id"], "name": live["name"], "answers": live["answers"]}),
        );
    }
}
