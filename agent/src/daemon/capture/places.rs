//! What the numbers in events stand for, and which of them the kernel holds to a pod's share of the ring.

use std::io;

use aya::maps::{HashMap as KernelMap, MapData};
use foldhash::HashMap;
use whydns_common::Share;
use whydns_core::{correlate::Point, facts::PodId};

use crate::daemon::node::namespaces;

pub type Shares = KernelMap<MapData, u32, [u64; 2]>;

pub struct Places {
    node: u32,
    /// The points of an interface's ingress and egress.
    interfaces: HashMap<u32, [Point; 2]>,
    namespaces: HashMap<u32, PodId>,
    shares: Shares,
    /// Each place that has a share: its pod, and its last refusal that has been reported.
    sharing: HashMap<u32, (PodId, u64)>,
}

impl Places {
    pub fn new(shares: Shares) -> io::Result<Self> {
        let (interfaces, namespaces, sharing) = Default::default();
        Ok(Self { node: namespaces::own()?, interfaces, namespaces, shares, sharing })
    }

    pub fn interface(&self, index: u32) -> Option<&[Point; 2]> {
        self.interfaces.get(&index)
    }

    /// The pod with this namespace, or `Some(None)` for the node's own.
    pub fn namespace(&self, inode: u32) -> Option<Option<PodId>> {
        if inode == self.node { Some(None) } else { self.namespaces.get(&inode).copied().map(Some) }
    }

    pub fn add_interface(&mut self, index: u32, points: [Point; 2]) {
        self.interfaces.insert(index, points);
        if let [Point::FromPod(pod), _] = points {
            self.share(index, pod);
        }
    }

    /// Of a pod's several interfaces, the first speaks for its namespace.
    pub fn add_namespace(&mut self, inode: u32, pod: PodId) {
        let pod = *self.namespaces.entry(inode).or_insert(pod);
        self.share(inode, pod);
    }

    pub fn remove_interface(&mut self, index: u32) {
        if let Some([Point::FromPod(pod), _]) = self.interfaces.remove(&index) {
            self.namespaces.retain(|_, owner| *owner != pod);
            for (place, _) in self.sharing.extract_if(|_, (owner, _)| *owner == pod) {
                let _ = self.shares.remove(&place);
            }
        }
    }

    fn share(&mut self, place: u32, pod: PodId) {
        // Past the map's 4,096 places a pod is simply not held to a share.
        if !self.sharing.contains_key(&place) && self.shares.insert(place, [0; 2], 0).is_ok() {
            self.sharing.insert(place, (pod, 0));
        }
    }

    /// The pods that have had an event refused since this was last asked.
    pub fn take_refused(&mut self) -> Vec<PodId> {
        let refused = |(place, (pod, reported)): (&u32, &mut (PodId, u64))| {
            let share: Share = bytemuck::cast(self.shares.get(place, 0).ok()?);
            (std::mem::replace(reported, share.refused) != share.refused).then_some(*pod)
        };
        self.sharing.iter_mut().filter_map(refused).collect()
    }
}
