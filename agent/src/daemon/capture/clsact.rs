//! clsact qdiscs and their filters, and which of them are whose.
//!
//! Adding or removing the qdisc stops the interface from sending for about 0.1 ms; changing its
//! filters loses nothing. So a qdisc is made only if there is none, and is never made anew.

use std::{
    hash::BuildHasher,
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

use aya::programs::{TcAttachType, tc};
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    tc::{TcAttribute, TcFilterBpfOption, TcHandle, TcMessage, TcOption},
};

use super::netlink::Netlink;

/// The start of the name of each of our programs.
pub const PREFIX: &str = "whydns_";
/// An empty chain of this number, which no packet reaches, marks a qdisc that whydns made.
const MARK: TcAttribute = TcAttribute::Chain(u32::from_be_bytes(*b"\0why"));
const BOTH: [TcAttachType; 2] = [TcAttachType::Ingress, TcAttachType::Egress];

/// This process's claim to a filter handle, which the kernel gives up when the process dies.
pub struct Owner {
    pub handle: u32,
    /// Whether it leaves empty qdiscs for the next whydns.
    pub keeps_qdiscs: bool,
    _claim: UnixDatagram,
}

impl Owner {
    pub fn new(keeps_qdiscs: bool) -> io::Result<Self> {
        // Never 1: AWS's network policy agent deletes whichever filter has that handle.
        let handle = std::hash::RandomState::new().hash_one(()) as u32 | 0x4000_0000;
        Ok(Self { handle, keeps_qdiscs, _claim: claim(handle)? })
    }

    pub fn owns(&self, filter: &TcFilter) -> bool {
        filter.program.is_some() && filter.handle() == self.handle
    }
}

fn claim(handle: u32) -> io::Result<UnixDatagram> {
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("whydns/{handle:08x}"))?)
}

pub struct TcFilter {
    message: TcMessage,
    /// Its program's name, if it is one of whydns's.
    pub program: Option<String>,
}

impl TcFilter {
    fn handle(&self) -> u32 {
        self.message.header.handle.into()
    }

    /// Whether the process that added it has died. It must be asked in the node's namespace.
    pub fn is_orphaned(&self) -> bool {
        self.program.is_some() && claim(self.handle()).is_ok()
    }
}

/// The place of one interface's clsact qdisc.
pub struct Clsact<'a> {
    pub netlink: &'a mut Netlink,
    pub index: u32,
}

impl Clsact<'_> {
    fn address(&self, parent: TcHandle, attributes: impl Into<Vec<TcAttribute>>) -> TcMessage {
        let mut message = TcMessage::default();
        message.header.index = self.index.cast_signed();
        message.header.parent = parent;
        message.attributes = attributes.into();
        message
    }

    fn side(&self, direction: TcAttachType, attributes: impl Into<Vec<TcAttribute>>) -> TcMessage {
        let ingress = direction == TcAttachType::Ingress;
        let minor = if ingress { TcHandle::MIN_INGRESS } else { TcHandle::MIN_EGRESS };
        self.address(TcHandle { major: u16::MAX, minor }, attributes)
    }

    /// Makes the qdisc on the interface called `name`, and returns false if its place is taken.
    pub fn make(&mut self, name: &str) -> bool {
        let made = tc::qdisc_add_clsact(name).is_ok();
        if made {
            // Unmarked, it merely stays when whydns has gone.
            let _ = self.netlink.create(Message::NewTrafficChain(self.side(BOTH[0], [MARK])));
        }
        made
    }

    pub fn exists(&mut self) -> io::Result<bool> {
        let qdiscs = self.netlink.dump(Message::GetQueueDiscipline(TcMessage::default()))?;
        Ok(qdiscs.iter().any(|qdisc| {
            matches!(qdisc, Message::NewQueueDiscipline(it)
                if it.header.index.cast_unsigned() == self.index
                    && it.attributes.contains(&TcAttribute::Kind("clsact".into())))
        }))
    }

    fn dump(&mut self, direction: TcAttachType) -> io::Result<Vec<Message>> {
        self.netlink.dump(Message::GetTrafficFilter(self.side(direction, [])))
    }

    /// The filters of one direction's first chain, in the order that they run.
    pub fn filters(&mut self, direction: TcAttachType) -> io::Result<Vec<TcFilter>> {
        let filter = |answer| {
            let Message::NewTrafficFilter(message) = answer else { return None };
            let name = |option: &TcOption| match option {
                TcOption::Bpf(TcFilterBpfOption::ProgName(name)) if name.starts_with(PREFIX) => {
                    Some(name.clone())
                }
                _ => None,
            };
            let program = message.attributes.iter().find_map(|attribute| match attribute {
                TcAttribute::Options(options) => options.iter().find_map(name),
                _ => None,
            });
            let elsewhere =
                message.attributes.iter().any(|it| matches!(it, TcAttribute::Chain(1..)));
            // Each priority is listed once by itself, without a handle.
            (message.header.handle != TcHandle::UNSPEC && !elsewhere)
                .then_some(TcFilter { message, program })
        };
        Ok(self.dump(direction)?.into_iter().filter_map(filter).collect())
    }

    /// Removes one direction's filters that are `unwanted`, and returns how many.
    pub fn remove(
        &mut self,
        direction: TcAttachType,
        unwanted: impl Fn(&TcFilter) -> bool,
    ) -> io::Result<usize> {
        let mut removed = 0;
        for TcFilter { mut message, .. } in self.filters(direction)?.into_iter().filter(unwanted) {
            message.attributes.retain(|attribute| matches!(attribute, TcAttribute::Kind(_)));
            // It fails if someone else has just done the same.
            removed +=
                usize::from(self.netlink.request(Message::DelTrafficFilter(message)).is_ok());
        }
        Ok(removed)
    }

    /// The same in both directions. Unless it is `kept`, the qdisc goes too if it is ours and empty.
    pub fn clear(&mut self, unwanted: impl Fn(&TcFilter) -> bool, kept: bool) -> io::Result<usize> {
        let removed = self.remove(BOTH[0], &unwanted)? + self.remove(BOTH[1], &unwanted)?;
        if !kept && self.is_marked()? && self.is_empty()? {
            // The kernel checks the kind.
            let qdisc = self.address(TcHandle::CLSACT, [TcAttribute::Kind("clsact".into())]);
            let _ = self.netlink.request(Message::DelQueueDiscipline(qdisc));
        }
        Ok(removed)
    }

    fn is_marked(&mut self) -> io::Result<bool> {
        let chains = self.netlink.dump(Message::GetTrafficChain(self.side(BOTH[0], [])))?;
        Ok(chains
            .iter()
            .any(|it| matches!(it, Message::NewTrafficChain(it) if it.attributes.contains(&MARK))))
    }

    /// Anything at all counts, even what cannot be decoded: it would go with the qdisc.
    fn is_empty(&mut self) -> io::Result<bool> {
        let skipped = self.netlink.skipped;
        Ok(self.dump(BOTH[0])?.is_empty()
            && self.dump(BOTH[1])?.is_empty()
            && self.netlink.skipped == skipped)
    }
}
