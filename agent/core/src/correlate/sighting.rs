//! What capture tells the core: a packet at a point, or a process at a socket.

use crate::{
    facts::{PodId, UplinkId},
    time::Time,
    wire::packet::{Endpoint, Transport},
};

/// One packet, seen once.
#[derive(Clone, Copy, Debug)]
pub struct Sighting<'a> {
    pub time: Time,
    pub point: Point,
    /// The kernel's address for the packet, or zero. It is soon reused, so never trusted alone.
    pub skb: u64,
    /// From the IP header on.
    pub packet: &'a [u8],
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Point {
    /// Coming out of a pod, on the node's side of its veth.
    FromPod(PodId),
    /// Going to a pod, on the node's side.
    ToPod(PodId),
    /// Arrived on the pod's side.
    InPod(PodId),
    In(UplinkId),
    Out(UplinkId),
    Loopback,
    /// Somewhere unknown, in a capture file.
    File,
    Dropped(KernelDrop),
}

impl Point {
    /// Whether a packet seen here is new to the node.
    pub fn is_entry(self) -> bool {
        matches!(self, Self::FromPod(_) | Self::In(_) | Self::Loopback)
    }

    pub fn kernel_drop(self) -> Option<KernelDrop> {
        if let Self::Dropped(drop) = self { Some(drop) } else { None }
    }
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct KernelDrop {
    /// The pod in whose namespace it happened, if not the node's.
    pub pod: Option<PodId>,
    pub cause: DropCause,
    /// The kernel's name for the reason, such as `NETFILTER_DROP`.
    pub name: Option<&'static &'static str>,
    /// Whether the packet had a conntrack entry.
    pub tracked: bool,
}

/// What the kernel's many drop reasons come to.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum DropCause {
    Netfilter,
    Tc,
    Routing,
    Neighbour,
    Checksum,
    Fragment,
    NoSocket,
    BufferFull,
    /// A bridge flooded a copy to a pod that it was not for.
    Bystander,
    Other,
    /// The kernel gave no reason, as it also does when it frees a harmless copy.
    Unexplained,
}

impl DropCause {
    pub fn may_be_harmless(self) -> bool {
        matches!(self, Self::Bystander | Self::Unexplained)
    }
}

/// A process's name, NUL-padded.
pub type ProcessName = [u8; 16];

/// A process sending or connecting to a DNS port.
#[derive(Clone, Copy, Debug)]
pub struct SocketUse {
    pub time: Time,
    /// The pod that it runs in, if not the node.
    pub pod: Option<PodId>,
    pub process: ProcessName,
    pub transport: Transport,
    pub local_port: u16,
    pub to: Endpoint,
    /// The call failed for want of a route, so no packet exists.
    pub unroutable: bool,
}
