//! Translates the places in events, which are interface indexes and namespace inodes, into pods and
//! uplinks. It also tells the kernel which places are held to a pod's share of the ring.

use std::io;

use aya::maps::{HashMap as KernelMap, MapData};
use foldhash::HashMap;
use whydns_common::Share;
use whydns_core::{correlate::Point, facts::PodId};

use crate::daemon::node::namespaces;

/// The kernel's `SHARES` map, which has the words of a [`Share`] for each place of a pod.
pub type Shares = KernelMap<MapData, u32, [u64; 2]>;

/// The places that belong to this node and its pods. Events from any other place are ignored.
pub struct Places {
    /// The inode of the node's own namespace.
    node: u32,
    /// The points of each interface's ingress and egress, by its index.
    interfaces: HashMap<u32, [Point; 2]>,
    /// The pod of each namespace, by its inode.
    namespaces: HashMap<u32, PodId>,
    shares: Shares,
    /// The pod of each place that has a share, with the time of the last refusal that was reported.
    sharing: HashMap<u32, (PodId, u64)>,
}

impl Places {
    pub fn new(shares: Shares) -> io::Result<Self> {
        Ok(Self {
            node: namespaces::own()?,
            interfaces: HashMap::default(),
            namespaces: HashMap::default(),
            shares,
            sharing: HashMap::default(),
        })
    }

    /// Returns the points of an interface's ingress and egress, if it is watched.
    pub fn interface(&self, index: u32) -> Option<&[Point; 2]> {
        self.interfaces.get(&index)
    }

    /// Returns the pod that has this namespace. The result is `Some(None)` for the node's own
    /// namespace, and `None` for one that is unknown.
    pub fn namespace(&self, inode: u32) -> Option<Option<PodId>> {
        if inode == self.node { Some(None) } else { self.namespaces.get(&inode).copied().map(Some) }
    }

    pub fn add_interface(&mut self, index: u32, points: [Point; 2]) {
        self.interfaces.insert(index, points);
        if let [Point::FromPod(pod), _] = points {
            self.share(index, pod);
        }
    }

    /// Gives a namespace to `pod`. Each interface has a [`PodId`] of its own, so if several lead to
    /// one namespace, the first keeps it.
    pub fn add_namespace(&mut self, inode: u32, pod: PodId) {
        let pod = *self.namespaces.entry(inode).or_insert(pod);
        self.share(inode, pod);
    }

    /// Forgets an interface. If it was a pod's, the pod's namespace and shares go with it.
    pub fn remove_interface(&mut self, index: u32) {
        if let Some([Point::FromPod(pod), _]) = self.interfaces.remove(&index) {
            self.namespaces.retain(|_, owner| *owner != pod);
            for (place, _) in self.sharing.extract_if(|_, (owner, _)| *owner == pod) {
                let _ = self.shares.remove(&place);
            }
        }
    }

    /// Holds the events from `place` to a share of the ring.
    fn share(&mut self, place: u32, pod: PodId) {
        // Past the map's 4,096 places a pod is simply not held to a share.
        if !self.sharing.contains_key(&place) && self.shares.insert(place, [0; 2], 0).is_ok() {
            self.sharing.insert(place, (pod, 0));
        }
    }

    /// Returns the pods that have had an event refused since the last call.
    pub fn take_refused(&mut self) -> Vec<PodId> {
        let refused = |(place, (pod, reported)): (&u32, &mut (PodId, u64))| {
            let share: Share = bytemuck::cast(self.shares.get(place, 0).ok()?);
            (std::mem::replace(reported, share.refused) != share.refused).then_some(*pod)
        };
        self.sharing.iter_mut().filter_map(refused).collect()
    }
}
