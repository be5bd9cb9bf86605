//! Reassembles fragmented IP datagrams, separately for each place that sees them.

use std::{collections::VecDeque, hash::Hash, net::IpAddr, time::Duration};

use foldhash::HashMap;

use super::packet::{Fragment, Ip};
use crate::time::Time;

/// The most datagrams that are tracked. Past it, the oldest is given up.
const MAX_DATAGRAMS: usize = 1024;
/// The most bytes of fragments that are held. Past it, the oldest datagram is given up.
const MAX_BYTES: usize = 4 << 20;
/// The most fragments of one datagram. It is enough for 65,535 bytes over a 576-byte link.
const MAX_PIECES: usize = 128;

/// The place that saw a datagram, and the datagram's source, destination and identification.
type DatagramKey<P> = (P, IpAddr, IpAddr, u32);

/// One fragment that has been seen.
struct Piece {
    fragment: Fragment,
    /// The offset in the datagram's payload at which this fragment ends.
    end: usize,
    /// The captured packet, with its IP header.
    packet: Vec<u8>,
}

/// A datagram of which some fragments are still to come.
struct Partial {
    started: Time,
    /// The fragments so far, in order of offset.
    pieces: Vec<Piece>,
}

impl Partial {
    /// The number of captured bytes that it holds.
    fn bytes(&self) -> usize {
        self.pieces.iter().map(|piece| piece.packet.len()).sum()
    }

    /// Whether the last fragment is here, and there is no gap before it.
    fn is_complete(&self) -> bool {
        let extend_without_gap =
            |end: usize, piece: &Piece| (piece.fragment.offset <= end).then(|| end.max(piece.end));
        self.pieces.last().is_some_and(|last| !last.fragment.more)
            && self.pieces.iter().try_fold(0, extend_without_gap).is_some()
    }
}

/// A reassembled datagram.
pub struct Reassembled {
    /// The IP payload, as far as it was captured without a gap.
    pub bytes: Vec<u8>,
    /// The number of further bytes that the payload had on the wire.
    pub missing: usize,
    /// The fragments as they were seen.
    pub packets: Vec<Vec<u8>>,
}

/// The datagrams that are being reassembled, by the place `P` that saw them.
pub struct Fragments<P> {
    partial: HashMap<DatagramKey<P>, Partial>,
    /// The datagrams in the order in which they started. An entry stays when its datagram is
    /// completed.
    order: VecDeque<(Time, DatagramKey<P>)>,
    /// The number of captured bytes in all incomplete datagrams.
    bytes: usize,
    /// The number of datagrams that were given up for lack of room.
    pub shed: u64,
}

impl<P> Default for Fragments<P> {
    fn default() -> Self {
        Self { partial: HashMap::default(), order: VecDeque::new(), bytes: 0, shed: 0 }
    }
}

impl<P: Copy + Eq + Hash> Fragments<P> {
    /// Takes one fragment, `ip` as parsed from `packet`, and returns the datagram that it completes.
    pub fn add(&mut self, time: Time, place: P, ip: &Ip<'_>, packet: &[u8]) -> Option<Reassembled> {
        let fragment = ip.fragment?;
        let end = fragment.offset + ip.payload.wire_len();
        if end > usize::from(u16::MAX) {
            return None;
        }
        while self.order.len() >= MAX_DATAGRAMS || self.bytes > MAX_BYTES {
            self.shed += u64::from(self.give_up_oldest()?);
        }
        let key = (place, ip.source, ip.destination, fragment.id);
        let partial = self.partial.entry(key).or_insert_with(|| {
            self.order.push_back((time, key));
            Partial { started: time, pieces: Vec::new() }
        });
        // A fragment at an offset that is already here is a duplicate, and is ignored.
        let at = partial
            .pieces
            .binary_search_by_key(&fragment.offset, |piece| piece.fragment.offset)
            .err()?;
        if partial.pieces.len() == MAX_PIECES {
            self.shed += 1;
            return None;
        }
        partial.pieces.insert(at, Piece { fragment, end, packet: packet.to_vec() });
        self.bytes += packet.len();
        if !partial.is_complete() {
            return None;
        }

        let whole = self.partial.remove(&key)?;
        self.bytes -= whole.bytes();
        let total = whole.pieces.last()?.end;
        let mut bytes = Vec::with_capacity(total);
        for piece in &whole.pieces {
            // If an earlier fragment was captured only in part, the bytes end at that gap.
            let Some(overlap) = bytes.len().checked_sub(piece.fragment.offset) else { break };
            let payload = Ip::parse(&piece.packet)?.payload.bytes;
            bytes.extend(payload.get(overlap..).unwrap_or_default());
        }
        bytes.truncate(total);
        let packets = whole.pieces.into_iter().map(|piece| piece.packet).collect();
        Some(Reassembled { missing: total - bytes.len(), bytes, packets })
    }

    /// Forgets datagrams that have been incomplete for `patience`.
    pub fn expire(&mut self, now: Time, patience: Duration) {
        while self.order.front().is_some_and(|&(started, _)| started + patience <= now) {
            self.give_up_oldest();
        }
    }

    /// Removes the oldest entry of `order`, and returns whether its datagram was still incomplete.
    /// Returns `None` if there is no entry.
    fn give_up_oldest(&mut self) -> Option<bool> {
        let (started, key) = self.order.pop_front()?;
        let still_incomplete =
            self.partial.get(&key).is_some_and(|partial| partial.started == started);
        if still_incomplete {
            self.bytes -= self.partial.remove(&key)?.bytes();
        }
        Some(still_incomplete)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{testing::build, wire::packet::Route};

    fn datagram(mark: u16, len: usize) -> Vec<u8> {
        let route =
            Route { from: build::endpoint("10.0.0.1:53"), to: build::endpoint("10.0.0.2:999") };
        build::udp(route, mark, &(0..len).map(|n| n as u8).collect::<Vec<_>>())
    }

    #[test]
    fn fragments_in_any_order_and_with_duplicates_give_the_datagram_once() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let packet = datagram(7, random.usize(700..5000));
            let mut pieces = build::fragments(&packet, random.usize(8..80) * 8);
            random.shuffle(&mut pieces);
            pieces.insert(1, pieces[0].clone());
            let mut fragments = Fragments::default();
            let whole: Vec<_> = (pieces.iter())
                .filter_map(|piece| fragments.add(Time(0), (), &Ip::parse(piece).unwrap(), piece))
                .map(|whole| whole.bytes)
                .collect();
            assert_eq!(whole, [&packet[20..]]);
            assert_eq!(fragments.bytes, 0);
        }
    }

    #[test]
    fn endless_first_fragments_are_shed_and_counted() {
        let mut fragments = Fragments::default();
        for mark in 0..5000 {
            let piece = build::fragments(&datagram(mark, 100), 64).remove(0);
            fragments.add(Time(0), (), &Ip::parse(&piece).unwrap(), &piece);
        }
        assert_eq!(fragments.partial.len(), MAX_DATAGRAMS);
        assert_eq!(fragments.shed, 5000 - MAX_DATAGRAMS as u64);
    }
}
