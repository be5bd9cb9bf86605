//! Fragmented UDP: reassembles it, and ties a dropped fragment, which has no ports, to its query.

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
        packet::{Captured, Content, Ip},
    },
};

/// Fragments of one datagram pass within this time.
const TOGETHER: Duration = Duration::from_secs(1);

/// A datagram's source and identification. A fragment is dropped before NAT or after it, at a place
/// where its first fragment has been seen with the same source.
type Identity = (std::net::IpAddr, u32);

pub struct Fragmented {
    pub pieces: Fragments<Point>,
    /// The journeys that recent first fragments answer.
    replies: Recent<Identity, (Time, Handle)>,
    /// Recent drops of fragments, which can precede the first one's sighting.
    drops: Recent<Identity, (Time, KernelDrop)>,
}

impl Fragmented {
    pub fn new() -> Self {
        Self { pieces: Fragments::default(), replies: Recent::default(), drops: Recent::default() }
    }

    pub fn expire(&mut self, now: Time, patience: Duration) {
        self.pieces.expire(now, patience);
    }
}

impl Correlator {
    pub(super) fn fragment(&mut self, seen: &Sighting<'_>, ip: &Ip<'_>, facts: &Facts) {
        let Some(fragment) = ip.fragment.filter(|_| ip.protocol == IpNumber::UDP) else { return };
        let key = (ip.source, fragment.id);
        // Each fragment has a buffer of its own, so the address identifies nothing.
        let seen = &Sighting { skb: 0, ..*seen };
        match (ip.content(), seen.point.kernel_drop()) {
            (Some(Content::Udp(route, data)), Some(drop)) => {
                self.fragmented.drops.insert(key, (seen.time, drop));
                return self.datagram(&Datagram { seen, ip, route, packets: &[] }, data, facts);
            }
            (Some(Content::Udp(route, data)), None) => {
                if let Some(message) = Message::new(data).filter(|message| !message.is_query())
                    && let Some(&handle) = self.answered_by(seen.point, route, message).last()
                {
                    self.fragmented.replies.insert(key, (seen.time, handle));
                    self.table
                        .update(handle, seen.time, facts, |journey| journey.partial_reply = true);
                }
            }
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
        // Checked last, and for every piece: whichever came first, the client lacks the dropped one.
        if let Some((first, handle)) = self.fragmented.replies.get(key)
            && let Some((dropped, drop)) = self.fragmented.drops.get(key)
            && seen.time < first.min(dropped) + TOGETHER
        {
            self.table
                .update(handle, seen.time, facts, |journey| journey.reply_dropped(seen, drop));
        }
    }
}
