//! Puts one TC program first on one interface, checks that it stays there, and takes it off again,
//! without touching anyone else's.

use std::{
    hash::BuildHasher,
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

use anyhow::{Result, bail};
use aya::programs::{
    LinkOrder, SchedClassifier, TcAttachType,
    tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions},
};
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    tc::{TcAttribute, TcFilterBpfOption, TcHandle, TcMessage, TcOption},
};
use nix::net::if_::if_indextoname;

use super::netlink::Netlink;

/// The start of the name of each of our programs.
const PREFIX: &str = "whydns_";
/// The first priority. Within one, the newest filter runs first.
const PRIORITY: u16 = 1;
pub const BOTH: [TcAttachType; 2] = [TcAttachType::Ingress, TcAttachType::Egress];

/// This process's claim to a clsact filter handle, which the kernel gives up when the process dies.
pub struct Owner {
    handle: u32,
    _claim: UnixDatagram,
}

impl Owner {
    pub fn new() -> io::Result<Self> {
        // Never 1: AWS's network policy agent deletes whichever filter has that handle.
        let handle = std::hash::RandomState::new().hash_one(()) as u32 | 0x4000_0000;
        Ok(Self { handle, _claim: claim(handle)? })
    }
}

fn claim(handle: u32) -> io::Result<UnixDatagram> {
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("whydns/{handle:08x}"))?)
}

/// A program on an interface.
pub enum Hook {
    /// Detaches when dropped, even by the process dying.
    Tcx { _link: SchedClassifierLink },
    /// Must be removed with [`Hooks::detach`].
    Filter { made_qdisc: bool },
}

/// Where ours stands among an interface's programs.
#[derive(Clone, Copy, Debug)]
pub struct Standing {
    /// No stranger runs before it.
    pub first: bool,
    pub strangers: bool,
}

pub struct Filter {
    message: TcMessage,
    /// Its program's name, if it is one of whydns's.
    pub program: Option<String>,
}

impl Filter {
    fn handle(&self) -> u32 {
        self.message.header.handle.into()
    }

    /// Whether the process that added it has died. It must be asked in the node's namespace.
    pub fn is_orphaned(&self) -> bool {
        self.program.is_some() && claim(self.handle()).is_ok()
    }
}

/// The TC hooks of the network namespace that it was made in.
pub struct Hooks<'a> {
    pub netlink: &'a mut Netlink,
    pub owner: &'a Owner,
}

fn address(index: u32, parent: TcHandle) -> TcMessage {
    let mut message = TcMessage::default();
    (message.header.index, message.header.parent) = (index.cast_signed(), parent);
    message
}

fn name_of(index: u32) -> Result<String> {
    Ok(if_indextoname(index)?.into_string()?)
}

fn dump_filters(
    netlink: &mut Netlink,
    index: u32,
    direction: TcAttachType,
) -> io::Result<Vec<Message>> {
    let minor = if direction == TcAttachType::Ingress {
        TcHandle::MIN_INGRESS
    } else {
        TcHandle::MIN_EGRESS
    };
    netlink.dump(Message::GetTrafficFilter(address(index, TcHandle { major: u16::MAX, minor })))
}

/// The clsact filters of one direction's first chain, in the order that they run.
pub fn filters(
    netlink: &mut Netlink,
    index: u32,
    direction: TcAttachType,
) -> io::Result<Vec<Filter>> {
    let answers = dump_filters(netlink, index, direction)?;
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
        // Each priority is listed once by itself, without a handle.
        let elsewhere = message.attributes.iter().any(|it| matches!(it, TcAttribute::Chain(1..)));
        (message.header.handle != TcHandle::UNSPEC && !elsewhere)
            .then_some(Filter { message, program })
    };
    Ok(answers.into_iter().filter_map(filter).collect())
}

pub fn remove(netlink: &mut Netlink, Filter { mut message, .. }: Filter) -> io::Result<()> {
    message.attributes.retain(|attribute| matches!(attribute, TcAttribute::Kind(_)));
    netlink.request(Message::DelTrafficFilter(message)).map(drop)
}

/// Removes the clsact qdisc if it is one and holds nothing. The kernel checks the kind.
pub fn remove_empty_qdisc(netlink: &mut Netlink, index: u32) -> io::Result<()> {
    let skipped = netlink.skipped;
    for direction in BOTH {
        // Anything at all counts, even what cannot be decoded: it would go with the qdisc.
        if !dump_filters(netlink, index, direction)?.is_empty() || netlink.skipped != skipped {
            return Ok(());
        }
    }
    let mut message = address(index, TcHandle::CLSACT);
    message.attributes.push(TcAttribute::Kind("clsact".into()));
    netlink.request(Message::DelQueueDiscipline(message)).map(drop)
}

impl Hooks<'_> {
    pub fn attach(
        &mut self,
        program: &mut SchedClassifier,
        index: u32,
        direction: TcAttachType,
        tcx: bool,
    ) -> Result<Hook> {
        let name = name_of(index)?;
        if tcx {
            let link = program.attach_with_options(
                &name,
                direction,
                TcAttachOptions::TcxOrder(LinkOrder::first()),
            )?;
            return Ok(Hook::Tcx { _link: program.take_link(link)? });
        }
        // An `ingress` qdisc would take an egress filter too, and run it on the wrong packets.
        let made_qdisc = tc::qdisc_add_clsact(&name).is_ok();
        if !made_qdisc && direction == TcAttachType::Egress && !self.has_clsact(index)? {
            bail!("it has an ingress qdisc, which leaves no place for an egress filter");
        }
        let options =
            NlOptions { priority: PRIORITY, handle: self.owner.handle.into(), classid: None };
        let link =
            program.attach_with_options(&name, direction, TcAttachOptions::Netlink(options))?;
        // aya would detach by index in whichever namespace it then is. The link owns no resource.
        std::mem::forget(program.take_link(link)?);
        Ok(Hook::Filter { made_qdisc })
    }

    fn has_clsact(&mut self, index: u32) -> io::Result<bool> {
        let qdiscs = self.netlink.dump(Message::GetQueueDiscipline(TcMessage::default()))?;
        Ok(qdiscs.iter().any(|qdisc| {
            matches!(qdisc, Message::NewQueueDiscipline(it)
                if it.header.index.cast_unsigned() == index && it.attributes.contains(&TcAttribute::Kind("clsact".into())))
        }))
    }

    /// Removes this process's clsact filter, if it is there.
    pub fn detach(&mut self, index: u32, direction: TcAttachType) -> io::Result<()> {
        let mine =
            |filter: &Filter| filter.program.is_some() && filter.handle() == self.owner.handle;
        filters(self.netlink, index, direction)?
            .into_iter()
            .filter(mine)
            .try_for_each(|filter| remove(self.netlink, filter))
    }

    /// Removes this process's clsact filters, and the qdisc if we made it and that leaves it empty.
    pub fn vacate(&mut self, index: u32, made_qdisc: bool) -> io::Result<()> {
        BOTH.into_iter().try_for_each(|direction| self.detach(index, direction))?;
        if made_qdisc { remove_empty_qdisc(self.netlink, index) } else { Ok(()) }
    }

    /// `program` is the kernel's ID for ours.
    pub fn standing(
        &mut self,
        program: u32,
        index: u32,
        direction: TcAttachType,
        tcx: bool,
    ) -> Result<Standing> {
        // Whether each is mine, and whether it is any whydns's. tcx programs run before filters.
        let mut order = Vec::new();
        if tcx {
            let (_, programs) = SchedClassifier::query_tcx(&name_of(index)?, direction)?;
            order.extend(
                programs
                    .iter()
                    .map(|it| (it.id() == program, it.name().starts_with(PREFIX.as_bytes()))),
            );
        }
        let mine = |filter: &Filter| filter.handle() == self.owner.handle;
        order.extend(
            filters(self.netlink, index, direction)?
                .iter()
                .map(|filter| (mine(filter), filter.program.is_some())),
        );
        Ok(Standing {
            first: order.iter().take_while(|(_, ours)| *ours).any(|(mine, _)| *mine),
            strangers: order.iter().any(|(_, ours)| !ours),
        })
    }
}

/// Whether the kernel has tcx, which came in 6.6.
pub fn kernel_has_tcx() -> bool {
    SchedClassifier::query_tcx("lo", TcAttachType::Ingress).is_ok()
}
