//! TC programs that behave as a CNI's do. Each stays attached until its value is dropped.

use std::net::IpAddr;

use aya::{
    Ebpf, EbpfLoader,
    programs::{
        LinkOrder, SchedClassifier, TcAttachType,
        tc::{self, NlOptions, TcAttachOptions},
    },
};

use super::{
    host::tc_word,
    network::{Node, Pod},
};

/// How a CNI attaches, and what it removes when it does.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Manner {
    /// Last, by whichever means the kernel prefers, and removing nothing.
    Polite,
    /// AWS's network policy agent: clsact's priority 1 and handle 1, in place of any with that handle.
    Aws,
    /// At the tail of tcx, and then it deletes clsact's filters.
    Cilium,
    /// On a new clsact qdisc, after deleting the old one with all that it held.
    Calico,
    /// At the head of tcx, which nothing is told of.
    Pushy,
}

/// A network policy on both sides of `pod`'s veth. It drops UDP on its way to the pod, and ends the
/// chain for everything else.
pub fn policy(node: &Node, pod: &Pod, manner: Manner) -> [Ebpf; 2] {
    if manner == Manner::Calico {
        node.attempt(&format!("tc qdisc del dev {} clsact", pod.interface));
    }
    [TcAttachType::Ingress, TcAttachType::Egress]
        .map(|direction| attach(node, pod, "cni_deny", &pod.interface, direction, manner))
}

/// Delivers from the uplink straight into `pod`, with `bpf_redirect_peer`.
pub fn deliver_directly(node: &Node, pod: &Pod) -> Ebpf {
    attach(node, pod, "cni_deliver", "eth0", TcAttachType::Ingress, Manner::Polite)
}

/// The lab's own eBPF object.
pub fn object(loader: &mut EbpfLoader<'_>) -> Ebpf {
    loader.btf(None).load_file(std::env::var("LAB_CNI").unwrap()).unwrap()
}

pub fn load<'a>(object: &'a mut Ebpf, program: &str) -> &'a mut SchedClassifier {
    let classifier: &mut SchedClassifier = object.program_mut(program).unwrap().try_into().unwrap();
    classifier.load().unwrap();
    classifier
}

fn attach(
    node: &Node,
    pod: &Pod,
    program: &str,
    interface: &str,
    direction: TcAttachType,
    manner: Manner,
) -> Ebpf {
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
    let index = node.within(|| nix::net::if_::if_nametoindex(&*pod.interface)).unwrap();
    let mut loader = EbpfLoader::new();
    loader.override_global("POD_ADDRESS", &address, true);
    loader.override_global("POD_INTERFACE", &index, true);
    let mut object = object(loader.override_global("POD_MAC", &mac[..], true));
    let classifier = load(&mut object, program);

    let side = tc_word(direction);
    let tc = |arguments: String| drop(node.attempt(&format!("tc {arguments}")));
    let filter = |priority, handle: u32| {
        TcAttachOptions::Netlink(NlOptions { priority, handle: handle.into(), classid: None })
    };
    let options = match manner {
        Manner::Polite if node.has_tcx() => TcAttachOptions::TcxOrder(LinkOrder::last()),
        Manner::Polite | Manner::Calico => filter(0, 0),
        Manner::Aws => {
            tc(format!("filter del dev {interface} {side} prio 1 handle 1 bpf"));
            filter(1, 1)
        }
        Manner::Cilium => TcAttachOptions::TcxOrder(LinkOrder::last()),
        Manner::Pushy => TcAttachOptions::TcxOrder(LinkOrder::first()),
    };
    node.within(|| {
        if matches!(options, TcAttachOptions::Netlink(_)) {
            let _ = tc::qdisc_add_clsact(interface);
        }
        classifier.attach_with_options(interface, direction, options).unwrap();
    });
    if manner == Manner::Cilium {
        tc(format!("filter del dev {interface} {side}"));
    }
    object
}
