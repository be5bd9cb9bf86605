//! Reassembles one direction of a DNS-over-TCP connection, and splits it into its length-prefixed
//! messages.
//!
//! Capture can start in the middle of a connection, miss segments or cut them short. The stream
//! then skips what it cannot read, and picks up again at a segment that starts like a message.

use bytes::{Buf, Bytes, BytesMut};

use super::{packet::Captured, u16_at};

/// The most memory that a stream may hold while it waits for a gap to be filled. Past it, the gap
/// is skipped.
const MAX_AHEAD_BYTES: usize = 256 << 10;
/// The most segments that may wait behind a gap. Past it, the gap is skipped.
const MAX_AHEAD_SEGMENTS: usize = 256;

/// A range of sequence numbers.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Span {
    pub start: u32,
    pub len: u32,
}

impl Span {
    /// Whether the two ranges share a number, allowing for wrap-around.
    pub fn overlaps(self, other: Self) -> bool {
        other.start.wrapping_sub(self.start) < self.len && other.len > 0
            || self.start.wrapping_sub(other.start) < other.len && self.len > 0
    }
}

/// A message taken from the stream.
pub struct Framed {
    /// The sequence numbers of the message and its length prefix. If it waited behind a gap, they reach
    /// back to the segment that filled the gap.
    pub span: Span,
    bytes: Bytes,
    /// The number of bytes at the message's end that were not captured.
    missing: usize,
}

impl Framed {
    pub fn data(&self) -> Captured<'_> {
        Captured { bytes: &self.bytes, missing: self.missing }
    }
}

/// A segment that came before the bytes that precede it.
struct EarlySegment {
    seq: u32,
    bytes: Bytes,
    /// The number of bytes at its end that were not captured.
    missing: usize,
}

/// The state of reassembly for one direction of a connection.
#[derive(Default)]
pub struct Stream {
    /// The sequence number of the next byte that is expected, which is the one that follows
    /// `buffer`. It is `None` while the stream's position is unknown.
    next: Option<u32>,
    /// The bytes that have come in order, and do not yet make a whole message.
    buffer: BytesMut,
    /// The segments that came early, and wait behind a gap.
    ahead: Vec<EarlySegment>,
    /// Whether `buffer` is known to begin at a message. If not, each segment is tried as a start.
    aligned: bool,
    /// Whether bytes have gone by unread since [`Self::take_skipped`] was last called.
    skipped: bool,
}

/// How far `seq` is past `next`; negative if it is before.
fn distance(next: u32, seq: u32) -> i64 {
    seq.wrapping_sub(next).cast_signed().into()
}

impl Stream {
    /// Notes where the stream's first byte is, from its SYN.
    pub fn start(&mut self, seq: u32) {
        if self.next.is_none() {
            self.next = Some(seq);
            self.aligned = true;
        }
    }

    /// Whether the stream's position is known, from a SYN or from data.
    pub fn is_started(&self) -> bool {
        self.next.is_some()
    }

    /// Whether the byte at `seq` has yet to be seen.
    pub fn awaits(&self, seq: u32) -> bool {
        self.next.is_none_or(|next| distance(next, seq) >= 0)
    }

    /// Estimates how much memory the stream holds. The overhead of each waiting segment is
    /// included, so that many tiny ones are not counted as cheap.
    pub fn buffered(&self) -> usize {
        let ahead = self.ahead.iter().map(|early| early.bytes.len()).sum::<usize>();
        self.buffer.capacity() + ahead + self.ahead.capacity() * 2 * size_of::<Bytes>()
    }

    /// Notes that the caller left some of the stream's messages unread.
    pub fn note_skipped(&mut self) {
        self.skipped = true;
    }

    /// Whether bytes have gone by unread since this was last asked.
    pub fn take_skipped(&mut self) -> bool {
        std::mem::take(&mut self.skipped)
    }

    /// Adds a segment, and appends the messages that it completes to `out`.
    pub fn push(&mut self, seq: u32, data: Captured<'_>, out: &mut Vec<Framed>) {
        let next = *self.next.get_or_insert(seq);
        let has_same_bytes =
            |early: &EarlySegment| early.seq == seq && early.bytes.len() >= data.bytes.len();
        if distance(next, seq) <= 0 {
            self.append(seq, data, out);
        } else if !self.ahead.iter().any(has_same_bytes) {
            let bytes = Bytes::copy_from_slice(data.bytes);
            self.ahead.push(EarlySegment { seq, bytes, missing: data.missing });
            if self.ahead.len() > MAX_AHEAD_SEGMENTS || self.buffered() > MAX_AHEAD_BYTES {
                self.skip_to(seq);
            }
        }
        let in_order = out.len();
        self.catch_up(out);
        // The messages that waited reach their reader only with this segment, so its fate is theirs.
        for Framed { span, .. } in &mut out[in_order..] {
            let reach = distance(seq, span.start).max(0) as u32;
            *span = Span { start: span.start.wrapping_sub(reach), len: span.len + reach };
        }
    }

    /// Notes that the peer has acknowledged everything before `ack`. Any of those bytes that
    /// capture missed will not be sent again, so their gaps are skipped, and the messages that
    /// waited behind them are appended to `out`.
    pub fn acknowledged(&mut self, ack: u32, out: &mut Vec<Framed>) {
        // A FIN takes one sequence number, so a difference of one is not a gap.
        while let Some(next) = self.next.filter(|&next| distance(next, ack) > 1) {
            let waiting = self.ahead.iter().map(|early| early.seq);
            let gap_end =
                waiting.chain([ack]).min_by_key(|&seq| distance(next, seq)).unwrap_or(ack);
            self.skip_to(gap_end);
            self.catch_up(out);
        }
    }

    /// Frees what is buffered; the stream picks up again at the next message.
    pub fn discard(&mut self) {
        self.skipped |= self.buffered() > 0;
        self.buffer = BytesMut::new();
        self.ahead = Vec::new();
        self.aligned = false;
        self.next = None;
    }

    /// Gives up the unfinished message and the bytes before `seq`, and goes on from there.
    fn skip_to(&mut self, seq: u32) {
        self.next = Some(seq);
        self.buffer = BytesMut::new();
        self.aligned = false;
        self.skipped = true;
    }

    /// Appends the waiting segments that are no longer behind a gap.
    fn catch_up(&mut self, out: &mut Vec<Framed>) {
        while let Some(next) = self.next
            && let Some(at) = self.ahead.iter().position(|early| distance(next, early.seq) <= 0)
        {
            let EarlySegment { seq, bytes, missing } = self.ahead.swap_remove(at);
            self.append(seq, Captured { bytes: &bytes, missing }, out);
        }
        // Free the list's memory too, since it counts towards `buffered`.
        if self.ahead.is_empty() {
            self.ahead = Vec::new();
        }
    }

    /// Adds a segment that starts at or before the next expected byte, and appends the messages
    /// that it completes to `out`.
    fn append(&mut self, seq: u32, data: Captured<'_>, out: &mut Vec<Framed>) {
        let already_seen = self.next.map_or(0, |next| next.wrapping_sub(seq) as usize);
        if already_seen >= data.wire_len() {
            return;
        }
        self.buffer.extend_from_slice(data.bytes.get(already_seen..).unwrap_or_default());
        let mut next = seq.wrapping_add(data.bytes.len().max(already_seen) as u32);
        let end = seq.wrapping_add(data.wire_len() as u32);
        if !self.aligned && self.buffer.len() >= 14 {
            // The buffer is taken to start at a message if its length prefix leaves room for a
            // header, and that header announces exactly one question.
            self.aligned =
                u16_at(&self.buffer, 0) >= Some(12) && u16_at(&self.buffer, 6) == Some(1);
            if !self.aligned {
                return self.skip_to(end);
            }
        }
        let messages_before = out.len();
        // Take each message that is whole, or whose rest was cut off by the capture.
        while self.aligned
            && let Some(len) = u16_at(&self.buffer, 0).map(usize::from)
            && (self.buffer.len() >= 2 + len || distance(next, end) > 0)
        {
            let span =
                Span { start: next.wrapping_sub(self.buffer.len() as u32), len: 2 + len as u32 };
            self.buffer.advance(2);
            let bytes = self.buffer.split_to(len.min(self.buffer.len())).freeze();
            // When a snap length cut the message, its length still says where the next one starts.
            let missing = len - bytes.len();
            next = next.wrapping_add(missing as u32);
            out.push(Framed { span, bytes, missing });
        }
        // The part of the segment that was not captured holds the start of another message.
        if distance(next, end) > 0 {
            return self.skip_to(end);
        }
        self.next = Some(next);
        if out.len() > messages_before {
            // The rest is copied, because it would otherwise keep the allocation that it shares
            // with the messages before it.
            self.buffer = BytesMut::from(&self.buffer[..]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::build;

    /// Builds `count` queries, and the stream that carries them.
    fn messages(count: u16) -> (Vec<Vec<u8>>, Vec<u8>) {
        let messages: Vec<_> = (0..count).map(|id| build::query(id, "db.shop", 1)).collect();
        let bytes = messages.iter().flat_map(|message| build::framed(message)).collect();
        (messages, bytes)
    }

    fn contents(framed: &[Framed]) -> Vec<&[u8]> {
        framed.iter().map(|message| message.data().bytes).collect()
    }

    #[test]
    fn any_segmentation_order_and_overlap_gives_the_same_messages() {
        let mut random = fastrand::Rng::with_seed(2);
        let (expected, bytes) = messages(20);
        for _ in 0..500 {
            let mut segments = Vec::new();
            let mut at = 0;
            while at < bytes.len() {
                let end = (at + random.usize(1..90)).min(bytes.len());
                segments.push(at..end);
                segments.push(random.usize(..=at)..random.usize(at..=end));
                at = end;
            }
            random.shuffle(&mut segments);
            let first = u32::MAX - random.u32(..600);
            let mut stream = Stream::default();
            let mut out = Vec::new();
            stream.start(first);
            for range in segments {
                stream.push(
                    first.wrapping_add(range.start as u32),
                    Captured::whole(&bytes[range]),
                    &mut out,
                );
            }
            assert_eq!(contents(&out), expected);
            assert!(!stream.take_skipped());
        }
    }

    #[test]
    fn joining_in_mid_message_waits_for_the_next_one() {
        let (expected, bytes) = messages(2);
        let half = bytes.len() / 2;
        let mut stream = Stream::default();
        let mut out = Vec::new();
        stream.push(5, Captured::whole(&bytes[5..half]), &mut out);
        stream.push(half as u32, Captured::whole(&bytes[half..]), &mut out);
        assert_eq!(contents(&out), expected[1..]);
        assert!(stream.take_skipped());
    }

    #[test]
    fn an_acknowledged_gap_is_skipped() {
        let (expected, bytes) = messages(2);
        let half = bytes.len() / 2;
        let mut stream = Stream::default();
        let mut out = Vec::new();
        stream.start(0);
        stream.push(half as u32, Captured::whole(&bytes[half..]), &mut out);
        assert!(out.is_empty());
        stream.acknowledged(bytes.len() as u32, &mut out);
        assert_eq!(contents(&out), expected[1..]);
    }

    #[test]
    fn a_segment_cut_by_the_snap_length_gives_the_start_of_its_message() {
        let (expected, bytes) = messages(2);
        let half = bytes.len() / 2;
        let mut stream = Stream::default();
        let mut out = Vec::new();
        stream.start(0);
        stream.push(0, Captured { bytes: &bytes[..16], missing: half - 16 }, &mut out);
        stream.push(half as u32, Captured::whole(&bytes[half..]), &mut out);
        assert_eq!(contents(&out), [&expected[0][..14], &expected[1]]);
        assert!(!stream.take_skipped());
    }
}
