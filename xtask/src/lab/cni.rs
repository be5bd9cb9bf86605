//! Attaches programs that behave as a CNI's do. Each stays attached until its value is dropped.

use std::{fs::File, net::IpAddr};

use aya::{
    Ebpf, EbpfLoader,
    maps::Array,
    programs::{
        CgroupAttachMode, CgroupSockAddr, LinkOrder, SchedClassifier, TcAttachType,
        tc::{self, NlOptions, TcAttachOptions},
    },
};

use super::{
    host::tc_word,
    kernel_has_drop_reasons,
    network::{Node, Pod},
    sandbox,
};

/// How a CNI attaches, and what it removes when it does.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Manner {
    /// It attaches last, by whichever means the kernel prefers, and removes nothing.
    Polite,
    /// It takes clsact's priority 1 and handle 1, replacing any filter that has them, as AWS's
    /// network policy agent does.
    Aws,
    /// It attaches at the tail of tcx, and then deletes clsact's filters. Without tcx it deletes them
    /// first, and takes priority 1 and handle 1.
    Cilium,
    /// It deletes the clsact qdisc with all that it holds, and attaches to a new one.
    Calico,
    /// It attaches at the head of tcx, which causes no notification.
    Pushy,
}

/// Attaches a network policy to both sides of `pod`'s veth. The policy drops UDP on its way to the
/// pod, and lets everything else pass without running later programs.
pub fn policy(node: &Node, pod: &Pod, manner: Manner) -> [Ebpf; 2] {
    if manner == Manner::Calico {
        node.attempt(&format!("tc qdisc del dev {} clsact", pod.interface));
    }
    [TcAttachType::Ingress, TcAttachType::Egress]
        .map(|direction| attach(node, pod, "cni_deny", &pod.interface, direction, manner))
}

/// Attaches a program that delivers packets from the uplink straight into `pod`, with
/// `bpf_redirect_peer`.
pub fn deliver_directly(node: &Node, pod: &Pod) -> Ebpf {
    attach(node, pod, "cni_deliver", "eth0", TcAttachType::Ingress, Manner::Polite)
}

/// A socket load balancer for one Service, as Cilium has. It is attached to all of the machine's
/// sockets, so it works only in the VM.
pub struct SocketBalancer(Ebpf);

impl SocketBalancer {
    pub fn attach(service: IpAddr) -> Self {
        // The helper that sets the error came with the release after drop reasons.
        let can_set_error = u32::from(kernel_has_drop_reasons());
        let mut this =
            Self(object(EbpfLoader::new().override_global("CAN_SET_ERROR", &can_set_error, true)));
        this.set(0, Some(service));
        let cgroups = File::open(sandbox::cgroups().expect("this runs only in the VM")).unwrap();
        for name in ["cni_connect", "cni_send"] {
            let program: &mut CgroupSockAddr =
                this.0.program_mut(name).unwrap().try_into().unwrap();
            program.load().unwrap();
            program.attach(&cgroups, CgroupAttachMode::Single).unwrap();
        }
        this
    }

    pub fn choose(&mut self, backend: Option<IpAddr>) {
        self.set(1, backend);
    }

    fn set(&mut self, index: u32, ip: Option<IpAddr>) {
        let octets = if let Some(IpAddr::V4(ip)) = ip { ip.octets() } else { [0; 4] };
        let mut addresses = Array::try_from(self.0.map_mut("SERVICE").unwrap()).unwrap();
        addresses.set(index, u32::from_ne_bytes(octets), 0).unwrap();
    }
}

/// Loads the lab's own eBPF object.
pub fn object(loader: &mut EbpfLoader<'_>) -> Ebpf {
    loader.btf(None).load_file(std::env::var("LAB_CNI").unwrap()).unwrap()
}

/// Loads one of the object's TC programs into the kernel.
pub fn load<'a>(object: &'a mut Ebpf, program: &str) -> &'a mut SchedClassifier {
    let classifier: &mut SchedClassifier = object.program_mut(program).unwrap().try_into().unwrap();
    classifier.load().unwrap();
    classifier
}

/// Loads `program`, set up for `pod`, and attaches it to one of the node's interfaces.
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
        Manner::Cilium if !node.has_tcx() => {
            tc(format!("filter del dev {interface} {side}"));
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
    if manner == Manner::Cilium && node.has_tcx() {
        tc(format!("filter del dev {interface} {side}"));
    }
    object
}
