//! Handles fragmented UDP. It reassembles datagrams, and ties the drop of a fragment to its query,
//! although only a datagram's first fragment has ports.

use std::time::Duration;

use etherparse::IpNumber;

use super::{
    Correlator,
    arena::Handle,
    index::Recent,
    sighting::{KernelDrop, Point, Sighting},
    udp::Datagram,
};
use crate::{
    facts::Facts,
    time::Time,
    wire::{
        dns::Message,
        fragments::Fragments,
        packet::{Captured, Content, Ip, Route},
    },
};

/// The time within which all fragments of one datagram are expected to pass.
const TOGETHER: Duration = Duration::from_secs(1);

/// A datagram's source address and IP identification. NAT can change the source, but whether a
/// fragment is dropped before NAT or after it, the first fragment has been seen on that side with
/// the same source.
type DatagramIdentity = (std::net::IpAddr, u32);

/// What is remembered about recent fragments.
pub struct Fragmented {
    /// The datagrams that are being reassembled, separately for each point.
    pub pieces: Fragments<Point>,
    /// For each recent first fragment of a reply, when it was seen and which journey it answers.
    replies: Recent<DatagramIdentity, (Time, Handle)>,
    /// Recent drops of fragments. They are kept because a drop can come before the first fragment
    /// is seen.
    drops: Recent<DatagramIdentity, (Time, KernelDrop)>,
    /// When a pod last sent the first fragment of a reply that answers nothing, by its route and mark.
    forgeries: Recent<(Route, u32), Time>,
}

impl Fragmented {
    pub fn new() -> Self {
        Self {
            pieces: Fragments::default(),
            replies: Recent::default(),
            drops: Recent::default(),
            forgeries: Recent::default(),
        }
    }

    /// Whether a datagram came from a pod in fragments, as a reply that answers nothing.
    pub fn is_forged(&self, datagram: &Datagram<'_>) -> bool {
        let sent = self.forgeries.get((datagram.route, datagram.ip.mark));
        sent.is_some_and(|sent| datagram.seen.time < sent + TOGETHER)
    }

    /// Forgets datagrams that have been incomplete for `patience`.
    pub fn expire(&mut self, now: Time, patience: Duration) {
        self.pieces.expire(now, patience);
    }
}

impl Correlator {
    /// Takes in a sighting of one IP fragment.
    pub(super) fn fragment(&mut self, seen: &Sighting<'_>, ip: &Ip<'_>, facts: &Facts) {
        let (Some(fragment), IpNumber::UDP) = (ip.fragment, ip.protocol) else { return };
        let key = (ip.source, fragment.id);
        // Each fragment has a buffer of its own, so a buffer's address does not identify the
        // datagram.
        let seen = &Sighting { skb: 0, ..*seen };
        match (ip.content(), seen.point.kernel_drop()) {
            // A dropped first fragment has the ports and the DNS header, so it is matched like any
            // dropped datagram.
            (Some(Content::Udp(route, data)), Some(drop)) => {
                self.fragmented.drops.insert(key, (seen.time, drop));
                return self.datagram(&Datagram { seen, ip, route, packets: &[] }, data, facts);
            }
            // The first fragment of a reply says which journey the other fragments belong to.
            (Some(Content::Udp(route, data)), None) => {
                if let Some(message) = Message::new(data).filter(|message| !message.is_query()) {
                    if let Some(&handle) = self.answered_by(seen.point, route, message).last() {
                        self.fragmented.replies.insert(key, (seen.time, handle));
                        self.table.update(handle, seen.time, facts, |journey| {
                            journey.partial_reply = true
                        });
                    } else if matches!(seen.point, Point::FromPod(_)) {
                        self.fragmented.forgeries.insert((route, ip.mark), seen.time);
                    }
                }
            }
            // A dropped fragment without ports can be tied to its reply only by its identity.
            (_, Some(drop)) => _ = self.fragmented.drops.insert(key, (seen.time, drop)),
            _ => {}
        }
        if seen.point.kernel_drop().is_none()
            && let Some(whole) = self.fragmented.pieces.add(seen.time, seen.point, ip, seen.packet)
        {
            let ip = Ip {
                fragment: None,
                payload: Captured { bytes: &whole.bytes, missing: whole.missing },
                ..*ip
            };
            let packets: Vec<_> = whole.packets.iter().map(Vec::as_slice).collect();
            if let Some(Content::Udp(route, data)) = ip.content() {
                self.datagram(&Datagram { seen, ip: &ip, route, packets: &packets }, data, facts);
            }
        }
        // If any fragment of a reply was dropped, the client cannot reassemble it. This is checked
        // for every fragment, since the drop and the first fragment can come in either order, and
        // it is checked last, since a sighting of the whole reply would clear the drop.
        if let Some((first_seen_at, handle)) = self.fragmented.replies.get(key)
            && let Some((dropped_at, drop)) = self.fragmented.drops.get(key)
            && seen.time < first_seen_at.min(dropped_at) + TOGETHER
        {
            self.table
                .update(handle, seen.time, facts, |journey| journey.reply_dropped(seen, drop));
        }
    }
}
