//! Deals with the far side of each pod interface. It finds the pod's namespace, and manages the
//! hook that may be needed inside it.

use std::{collections::BTreeMap, os::fd::AsRawFd};

use anyhow::Result;
use aya::programs::TcAttachType;
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    nsid::{NsidAttribute, NsidMessage},
};
use whydns_core::{facts::PodId, time::Time};

use super::{
    clsact::Owner,
    hooks::{Hook, Hooks},
    netlink::Netlink,
    programs::Programs,
};
use crate::daemon::node::namespaces::{self, Namespace};

/// The name of the program that goes on the pod's own end of the veth.
pub const PROGRAM: &str = "whydns_pod";

/// What is at the far end of a pod interface.
pub struct PodSide {
    pub id: PodId,
    /// When the interface appeared, or zero if it was there before whydns started.
    pub appeared: Time,
    /// The ID by which the node knows the pod's namespace, and the index of the veth's end there.
    pub peer: Option<(i32, u32)>,
    /// The pod's namespace, once it has been found.
    pub namespace: Option<Namespace>,
    /// The hook on the pod's own end of the veth, if one was needed.
    pub hook: Option<Hook>,
}

/// Returns the ID by which the node knows `namespace`. There is one only if a link leads there.
pub fn namespace_id(netlink: &mut Netlink, namespace: &Namespace) -> Option<i32> {
    let file = namespace.open().ok()?;
    let mut message = NsidMessage::default();
    message.attributes.push(NsidAttribute::Fd(file.as_raw_fd().cast_unsigned()));
    let Message::NewNsId(answer) = netlink.request(Message::GetNsId(message)).ok()?.pop()? else {
        return None;
    };
    answer
        .attributes
        .iter()
        .find_map(|it| if let NsidAttribute::Id(id @ 0..) = it { Some(*id) } else { None })
}

/// Gives each of `pods` its namespace as it is now, where that can be found.
pub fn locate<'a>(netlink: &mut Netlink, pods: impl Iterator<Item = &'a mut PodSide>) {
    let mut all = namespaces::scan();
    let (known, unknown): (Vec<_>, Vec<_>) = pods.partition(|pod| pod.namespace.is_some());
    let mut by_id = BTreeMap::new();
    for pod in known {
        // A namespace that has no process at present is kept, since drops are known by its inode.
        if let Some(fresh) = pod.namespace.as_ref().and_then(|old| all.remove(&old.inode)) {
            pod.namespace = Some(fresh);
        }
        by_id.extend(pod.peer.map(|(id, _)| id).zip(pod.namespace.clone()));
    }
    if !unknown.is_empty() {
        by_id.extend(
            all.into_values()
                .filter_map(|namespace| Some((namespace_id(netlink, &namespace)?, namespace))),
        );
    }
    for pod in unknown {
        pod.namespace = pod.peer.and_then(|(id, _)| by_id.get(&id).cloned());
    }
}

impl PodSide {
    pub fn has_process(&self) -> bool {
        self.namespace.as_ref().is_some_and(|namespace| namespace.processes().next().is_some())
    }

    /// Hooks the pod's own end of the veth, which sees what `bpf_redirect_peer` delivers.
    pub fn enter(&mut self, programs: &mut Programs, owner: &Owner, tcx: bool) -> Result<()> {
        if let (Some(namespace), Some((_, index))) = (&self.namespace, self.peer) {
            let (program, _) = programs.classifier(PROGRAM)?;
            let attach = || {
                Hooks { netlink: &mut Netlink::new()?, owner }.attach(
                    program,
                    index,
                    TcAttachType::Ingress,
                    tcx,
                )
            };
            self.hook = Some(namespace.visit(attach)??);
        }
        Ok(())
    }

    /// Removes the hook from the pod's own end of the veth.
    pub fn leave(&mut self, owner: &Owner) {
        if let (Some(Hook::Filter), Some(namespace), Some((_, index))) =
            (self.hook.take(), &self.namespace, self.peer)
        {
            // If this fails, the pod and the filter with it are going anyway.
            let _ =
                namespace.visit(|| Hooks { netlink: &mut Netlink::new()?, owner }.vacate(index));
        }
    }
}
