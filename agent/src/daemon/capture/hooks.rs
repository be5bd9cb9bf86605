//! Puts a TC program first on an interface, checks that it stays there, and takes it off again. It
//! never touches another owner's programs.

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

/// The clsact priority that runs first. Within one priority, the newest filter runs first.
const PRIORITY: u16 = 1;

/// One of our programs, attached to one direction of an interface.
pub enum Hook {
    /// A tcx link, which detaches when it is dropped or when the process dies.
    Tcx { _link: SchedClassifierLink },
    /// A clsact filter, which must be removed with [`Hooks::vacate`].
    Filter,
}

/// Where our program stands among those of one direction of an interface. A stranger is a program
/// that is not any whydns's.
#[derive(Clone, Copy, Debug)]
pub struct HookRank {
    /// Whether our program is attached and no stranger runs before it.
    pub first: bool,
    /// Whether there is any stranger.
    pub strangers: bool,
    /// Whether a stranger is attached with tcx, where it runs before every clsact filter.
    pub strangers_in_tcx: bool,
}

/// Whose a TC program on an interface is.
#[derive(Clone, Copy, PartialEq)]
enum Ownership {
    ThisProcess,
    OtherWhydns,
    Stranger,
}

impl Ownership {
    fn new(of_whydns: bool, of_this_process: bool) -> Self {
        match (of_whydns, of_this_process) {
            (false, _) => Self::Stranger,
            (true, false) => Self::OtherWhydns,
            (true, true) => Self::ThisProcess,
        }
    }
}

/// Attaches, checks and removes hooks in the network namespace in which `netlink` was opened.
pub struct Hooks<'a> {
    pub netlink: &'a mut Netlink,
    pub owner: &'a Owner,
}

/// Returns the present name of the interface with this index.
fn name_of(index: u32) -> Result<String> {
    let name = if_indextoname(index)?.into_string()?;
    // When the call fails, nix returns an empty name instead of an error.
    ensure!(!name.is_empty(), "no interface has the index {index}");
    Ok(name)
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
        // Dropping the link would make aya detach by interface index, in whichever namespace the
        // thread is in by then. The link owns no resource, so forgetting it leaks nothing.
        std::mem::forget(program.take_link(link)?);
        Ok(Hook::Filter)
    }

    /// Removes this process's clsact filters.
    pub fn vacate(&mut self, index: u32) -> io::Result<()> {
        let mut clsact = Clsact { netlink: self.netlink, index };
        clsact.clear(|filter| self.owner.owns(filter), self.owner.keeps_qdiscs).map(drop)
    }

    /// Finds where our program stands on an interface. `program` is the kernel's ID for it.
    pub fn rank(&mut self, program: u32, index: u32, direction: TcAttachType) -> Result<HookRank> {
        // The programs are listed in the order in which they run: tcx first, and then the filters.
        let mut order = Vec::new();
        if kernel_has_tcx() {
            let (_, programs) = SchedClassifier::query_tcx(&name_of(index)?, direction)?;
            order.extend(programs.iter().map(|it| {
                Ownership::new(it.name().starts_with(PREFIX.as_bytes()), it.id() == program)
            }));
        }
        let strangers_in_tcx = order.contains(&Ownership::Stranger);
        let filters = Clsact { netlink: self.netlink, index }.filters(direction)?;
        order.extend(
            filters.iter().map(|it| Ownership::new(it.program.is_some(), self.owner.owns(it))),
        );
        let leader = order.iter().find(|&&it| it != Ownership::OtherWhydns);
        Ok(HookRank {
            first: leader == Some(&Ownership::ThisProcess),
            strangers: order.contains(&Ownership::Stranger),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_that_does_not_exist_has_no_name() {
        assert_eq!(name_of(1).unwrap(), "lo");
        assert!(name_of(i32::MAX.cast_unsigned()).is_err());
    }
}
