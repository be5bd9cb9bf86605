//! Removes the clsact filters of whydns processes that have died. tcx programs go with their process.

use std::io;

use anyhow::{Context, Result};
use nix::net::if_::if_nameindex;

use super::{
    clsact::{Clsact, TcFilter},
    netlink::Netlink,
    pods, privileges,
};
use crate::daemon::node::namespaces;

/// Cleans the node and its pods, and returns how many filters it removed. Whoever is about to
/// attach should `keep_qdiscs`.
pub fn remove_leftovers(keep_qdiscs: bool) -> Result<usize> {
    privileges::check()?;
    let mut node = Netlink::new()?;
    let own = namespaces::own()?;
    let open = || -> io::Result<_> {
        Ok((Netlink::new()?, if_nameindex()?.iter().map(|it| it.index()).collect()))
    };
    let mut removed = sweep(open()?, false, keep_qdiscs).context("cannot remove old TC filters")?;
    for namespace in namespaces::scan().into_values().filter(|it| it.inode != own) {
        // The socket goes on speaking to the pod's namespace from ours.
        if pods::namespace_id(&mut node, &namespace).is_some()
            && let Ok(Ok(inside)) = namespace.visit(open)
        {
            removed += sweep(inside, true, keep_qdiscs).unwrap_or(0);
        }
    }
    Ok(removed)
}

fn sweep(
    (mut netlink, indexes): (Netlink, Vec<u32>),
    in_pod: bool,
    keep_qdiscs: bool,
) -> io::Result<usize> {
    // A neighbouring namespace may be another node, whose own agent we cannot see.
    let left_over = |filter: &TcFilter| {
        (filter.program.as_deref() == Some(pods::PROGRAM)) == in_pod && filter.is_orphaned()
    };
    indexes
        .into_iter()
        .map(|index| Clsact { netlink: &mut netlink, index }.clear(left_over, keep_qdiscs))
        .sum()
}
