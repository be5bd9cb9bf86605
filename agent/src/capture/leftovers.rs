//! Removes the clsact filters of whydns processes that have died. tcx programs go with their process.

use std::io;

use anyhow::{Context, Result};
use nix::net::if_::if_nameindex;

use super::{hooks, netlink::Netlink, pods, privileges};
use crate::node::namespaces;

/// Cleans the node and its pods, and returns how many filters it removed.
pub fn remove_leftovers() -> Result<usize> {
    privileges::check()?;
    let (mut node, own) = (Netlink::new()?, namespaces::own()?);
    let open = || -> io::Result<_> {
        Ok((Netlink::new()?, if_nameindex()?.iter().map(|it| it.index()).collect()))
    };
    let mut removed = sweep(open()?, false).context("cannot remove old TC filters")?;
    for namespace in namespaces::scan().into_values().filter(|it| it.inode != own) {
        // The socket goes on speaking to the pod's namespace from ours.
        if pods::namespace_id(&mut node, &namespace).is_some()
            && let Ok(Ok(inside)) = namespace.visit(open)
        {
            removed += sweep(inside, true).unwrap_or(0);
        }
    }
    Ok(removed)
}

fn sweep((mut netlink, indexes): (Netlink, Vec<u32>), in_pod: bool) -> io::Result<usize> {
    let mut removed = 0;
    for index in indexes {
        let before = removed;
        for direction in hooks::BOTH {
            for filter in hooks::filters(&mut netlink, index, direction)? {
                // A neighbouring namespace may be another node, whose own agent we cannot see.
                if (filter.program.as_deref() == Some(pods::PROGRAM)) == in_pod
                    && filter.is_orphaned()
                {
                    removed += usize::from(hooks::remove(&mut netlink, filter).is_ok());
                }
            }
        }
        if removed > before {
            let _ = hooks::remove_empty_qdisc(&mut netlink, index);
        }
    }
    Ok(removed)
}
