//! Puts one TC program first on one interface, checks that it stays there, and takes it off again,
//! without touching anyone else's.

use std::{io, sync::LazyLock};

use anyhow::{Result, ensure};
use aya::programs::{
    LinkOrder, SchedClassifier, TcAttachType,
    tc::{NlOptions, SchedClassifierLink, TcAttachOptions},
};
use nix::net::if_::if_indextoname;

use super::{
    clsact::{Clsact, Owner, PREFIX},
    netlink::Netlink,
};

/// clsact's first priority. Within one, the newest filter runs first.
const PRIORITY: u16 = 1;

/// A program on an interface.
pub enum Hook {
    /// Detaches when dropped, even by the process dying.
    Tcx { _link: SchedClassifierLink },
    /// Must be removed with [`Hooks::vacate`].
    Filter,
}

/// Where ours stands among an interface's programs.
#[derive(Clone, Copy, Debug)]
pub struct HookRank {
    /// No stranger runs before it.
    pub first: bool,
    pub strangers: bool,
    pub strangers_in_tcx: bool,
}

/// The TC hooks of the network namespace that it was made in.
pub struct Hooks<'a> {
    pub netlink: &'a mut Netlink,
    pub owner: &'a Owner,
}

fn name_of(index: u32) -> Result<String> {
    Ok(if_indextoname(index)?.into_string()?)
}

impl Hooks<'_> {
    /// Puts `program` first, in place of this process's filter if there is one further back.
    pub fn attach(
        &mut self,
        program: &mut SchedClassifier,
        index: u32,
        direction: TcAttachType,
        tcx: bool,
    ) -> Result<Hook> {
        let name = name_of(index)?;
        if tcx {
            let options = TcAttachOptions::TcxOrder(LinkOrder::first());
            let link = program.attach_with_options(&name, direction, options)?;
            return Ok(Hook::Tcx { _link: program.take_link(link)? });
        }
        let mut clsact = Clsact { netlink: self.netlink, index };
        // An `ingress` qdisc would take an egress filter too, and run it on the wrong packets.
        ensure!(
            clsact.make(&name) || direction == TcAttachType::Ingress || clsact.exists()?,
            "it has an ingress qdisc, which leaves no place for an egress filter"
        );
        clsact.remove(direction, |filter| self.owner.owns(filter))?;
        let options =
            NlOptions { priority: PRIORITY, handle: self.owner.handle.into(), classid: None };
        let link =
            program.attach_with_options(&name, direction, TcAttachOptions::Netlink(options))?;
        // aya would detach by index in whichever namespace it then is. The link owns no resource.
        std::mem::forget(program.take_link(link)?);
        Ok(Hook::Filter)
    }

    /// Removes this process's clsact filters.
    pub fn vacate(&mut self, index: u32) -> io::Result<()> {
        let mut clsact = Clsact { netlink: self.netlink, index };
        clsact.clear(|filter| self.owner.owns(filter), self.owner.keeps_qdiscs).map(drop)
    }

    /// `program` is the kernel's ID for ours.
    pub fn standing(
        &mut self,
        program: u32,
        index: u32,
        direction: TcAttachType,
    ) -> Result<HookRank> {
        // Whether each is mine, and whether it is any whydns's. tcx programs run before filters.
        let mut order = Vec::new();
        if kernel_has_tcx() {
            let (_, programs) = SchedClassifier::query_tcx(&name_of(index)?, direction)?;
            let is_ours = |name: &[u8]| name.starts_with(PREFIX.as_bytes());
            order.extend(programs.iter().map(|it| (it.id() == program, is_ours(it.name()))));
        }
        let strangers_in_tcx = order.iter().any(|(_, ours)| !ours);
        let filters = Clsact { netlink: self.netlink, index }.filters(direction)?;
        order.extend(filters.iter().map(|it| (self.owner.owns(it), it.program.is_some())));
        Ok(HookRank {
            first: order.iter().take_while(|(_, ours)| *ours).any(|(mine, _)| *mine),
            strangers: order.iter().any(|(_, ours)| !ours),
            strangers_in_tcx,
        })
    }
}

/// Whether the kernel has tcx, which came in 6.6.
pub fn kernel_has_tcx() -> bool {
    static FOUND: LazyLock<bool> =
        LazyLock::new(|| SchedClassifier::query_tcx("lo", TcAttachType::Ingress).is_ok());
    *FOUND
}
