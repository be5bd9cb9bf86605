//! TC programs that behave as a CNI's do. Each stays attached until its value is dropped.

use std::net::IpAddr;

use aya::{
    Ebpf, EbpfLoader,
    programs::{SchedClassifier, TcAttachType, tc},
};

use super::network::{Node, Pod};

/// Drops UDP on its way to `pod`, after whatever is attached already.
pub fn deny_replies(node: &Node, pod: &Pod) -> Ebpf {
    attach(node, pod, "cni_deny", &pod.interface, TcAttachType::Egress)
}

/// Delivers from the uplink straight into `pod`, with `bpf_redirect_peer`.
pub fn deliver_directly(node: &Node, pod: &Pod) -> Ebpf {
    attach(node, pod, "cni_deliver", "eth0", TcAttachType::Ingress)
}

fn attach(node: &Node, pod: &Pod, program: &str, interface: &str, direction: TcAttachType) -> Ebpf {
    let address: [u8; 16] = match pod.ip {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let link: serde_json::Value =
        serde_json::from_str(&pod.run("ip -json link show eth0")).unwrap();
    let mac: Vec<_> = link[0]["address"]
        .as_str()
        .unwrap()
        .split(':')
        .map(|byte| u8::from_str_radix(byte, 16).unwrap())
        .collect();
    node.within(|| {
        let index = nix::net::if_::if_nametoindex(&*pod.interface).unwrap();
        let mut loader = EbpfLoader::new();
        loader.btf(None).override_global("POD_ADDRESS", &address, true);
        loader.override_global("POD_INTERFACE", &index, true).override_global(
            "POD_MAC",
            &mac[..],
            true,
        );
        let mut ebpf = loader.load_file(std::env::var("LAB_CNI").unwrap()).unwrap();
        let classifier: &mut SchedClassifier =
            ebpf.program_mut(program).unwrap().try_into().unwrap();
        classifier.load().unwrap();
        let _ = tc::qdisc_add_clsact(interface);
        classifier.attach(interface, direction).unwrap();
        ebpf
    })
}
