//! Tests capture files as people bring them, and the page of `report` in a real browser.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use super::scenarios;
use crate::lab::{
    Lab,
    sandbox::SCRATCH,
    servers::DB,
    wait_until,
    whydns::{Process, Trace, assert_refused, binary},
};

scenarios! {
    dns_inside_vxlan_is_read_and_a_file_without_dns_says_what_it_has: EACH, Tools;
    a_pcapng_keeps_its_pods_names_and_survives_any_comment: V4, Tools;
    the_page_works_in_a_browser_in_light_and_dark_and_in_print: V4, Tools;
}

/// Has tcpdump record the node's uplink while `traffic` runs, until it has so many `packets`.
fn record(lab: &Lab, name: &str, filter: &str, packets: usize, traffic: impl FnOnce()) -> String {
    let file = format!("{SCRATCH}/{name}");
    let line = format!(
        "sh -c 'exec tcpdump -i eth0 --immediate-mode -Z root -c {packets} -w {file} {filter} 2>&1'"
    );
    let mut tcpdump = Process::spawn(&mut lab.node.command(&line));
    tcpdump.expect(json!("~listening on"));
    traffic();
    assert!(tcpdump.wait().success());
    file
}

fn dns_inside_vxlan_is_read_and_a_file_without_dns_says_what_it_has(lab: &Lab) {
    lab.node.join_by_vxlan(&lab.far);
    // The tunnel also carries the nodes' own multicast, so the inner packet must be UDP.
    let inner_protocol = lab.family.pick(73, 90);
    let filter = format!("udp port 8472 and ether[{inner_protocol}] == 17");
    let file =
        record(lab, "overlay.pcap", &filter, 6, || assert_eq!(lab.pod.ask(lab.service, 3), 3));
    let read =
        |flags: &str| lab.node.whydns(&format!("trace --read {file} {flags}")).output().unwrap();
    let whole = read("");
    assert!(
        String::from_utf8_lossy(&whole.stdout).ends_with("3 queries: 3 ok\n")
            && whole.stderr.is_empty(),
        "{whole:?}"
    );
    let other_port = read("--dns-port 54");
    assert!(
        String::from_utf8_lossy(&other_port.stderr)
            .contains("no DNS among its 6 packets: 6 UDP port 53"),
        "{other_port:?}"
    );
}

fn a_pcapng_keeps_its_pods_names_and_survives_any_comment(lab: &Lab) {
    let plain =
        record(lab, "plain.pcap", "udp port 53", 4, || assert_eq!(lab.pod.ask(lab.service, 2), 2));
    let shell = |script: &str| {
        lab.node.command("bash -c").arg(script).current_dir(SCRATCH).output().unwrap()
    };
    let comments = r"-a '1:pod=shop/api verdict=ok' -a $'2:caf\xe9' --capture-comment $'\xff'";
    assert!(
        shell(&format!("editcap -F pcapng {comments} {plain} {SCRATCH}/named.pcapng"))
            .status
            .success()
    );
    assert!(
        fs::read(format!("{SCRATCH}/named.pcapng")).unwrap().windows(4).any(|it| it == b"caf\xe9")
    );

    // The name outlives being written again by whydns, and read back.
    let whydns = binary();
    lab.node.run(&format!(
        "{whydns} trace --read {SCRATCH}/named.pcapng --pcap {SCRATCH}/again.pcapng"
    ));
    let trace = Trace::of(
        &mut lab.node.whydns(&format!("trace --read {SCRATCH}/again.pcapng shop/api -o json")),
    );
    trace.queries(
        2,
        json!({"verdict": "ok", "client": {"namespace": "shop", "pod": "api", "workload": null}}),
    );
    let nameless = shell(&format!("{whydns} trace --read {plain} -n shop"));
    assert!(
        nameless.status.code() == Some(2)
            && String::from_utf8_lossy(&nameless.stderr).contains("has no pod names")
    );

    let before = fs::read(&plain).unwrap();
    for arguments in [
        format!("trace --read - --pcap {plain} <{plain}"),
        format!("trace --read {plain} --pcap {plain}.link"),
        format!("report --read {plain} --out {plain}"),
    ] {
        assert_refused(
            &shell(&format!("ln -f {plain} {plain}.link; {whydns} {arguments}")),
            "would overwrite",
        );
    }
    assert_eq!(fs::read(&plain).unwrap(), before);
}

fn the_page_works_in_a_browser_in_light_and_dark_and_in_print(lab: &Lab) {
    let hostile = "<script>document.title='owned'</script><img/src=x>.example.org.";
    let mut trace = Trace::start(
        &lab.node,
        &format!("trace --cluster-dns {} --pcap {SCRATCH}/night.pcapng", lab.service),
    );
    assert!(lab.pod.dig(DB).contains("NOERROR"));
    (0..5).for_each(|_| assert!(lab.pod.dig(&format!("\"{hostile}\"")).contains("status:")));
    trace.process.nth(6, &json!({"type": "query"}));
    trace.process.signal(Signal::SIGINT);
    trace.process.wait();
    lab.node.run(&format!(
        "{} report --read {SCRATCH}/night.pcapng --out {SCRATCH}/night.html",
        binary()
    ));

    let browse = |flags: &str| {
        let quiet = "--headless --no-sandbox --disable-gpu --no-first-run --disable-background-networking --disable-dev-shm-usage";
        let mut chromium = lab.node.command(&format!(
            "chromium {quiet} --user-data-dir={SCRATCH}/browser {flags} file://{SCRATCH}/night.html"
        ));
        String::from_utf8(
            chromium.env("HOME", SCRATCH).env("TMPDIR", SCRATCH).output().unwrap().stdout,
        )
        .unwrap()
    };
    let document = browse("--dump-dom");
    assert!(
        document.contains("&lt;script&gt;")
            && document.contains("<svg")
            && document.contains("0 of 6 queries failed"),
        "{document}"
    );
    assert!(!document.contains("<script") && !document.contains("<img"), "{document}");
    let corner_in = |scheme: u8| {
        browse(&format!(
            "--blink-settings=preferredColorScheme={scheme} --screenshot={SCRATCH}/{scheme}.png"
        ));
        let mut picture =
            png::Decoder::new(fs::File::open(format!("{SCRATCH}/{scheme}.png")).unwrap())
                .read_info()
                .unwrap();
        picture.next_row().unwrap().unwrap().data()[0]
    };
    let dark = corner_in(0);
    let light = corner_in(1);
    assert!(
        dark < 40 && light == 255,
        "the corner's red is {dark} in the dark and {light} in the light"
    );
    browse(&format!("--print-to-pdf={SCRATCH}/night.pdf"));
    wait_until("the printed page", || {
        lab.node
            .stdout_of(&format!("pdftotext {SCRATCH}/night.pdf -"))
            .contains("0 of 6 queries failed")
    });
}
