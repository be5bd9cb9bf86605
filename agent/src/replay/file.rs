//! Reads the IP packets of a pcap or pcapng file, gzipped or not, with the times that the file
//! gives them.

#![forbid(unsafe_code)]

use std::{
    io::{self, BufReader, Cursor, Read},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use flate2::read::MultiGzDecoder;
use pcap_file::{
    pcap::{PcapReader, PcapTsResolution},
    pcapng::{
        Block, PcapNgParser,
        blocks::{enhanced_packet::EnhancedPacketOption, opt_common::CommonOption},
    },
};
use whydns_core::{
    time::Time,
    wire::{link::LinkLayer, tunnel},
};

use super::blocks::Blocks;

/// The length of the longest record or block that can be read. libpcap's own limit on a packet is a
/// quarter of this.
const BUFFER: usize = 1 << 20;

/// One frame of a file.
pub struct FileFrame<'a> {
    pub time: Time,
    /// Its IP packet if it has one, taken out of any tunnel.
    pub packet: Option<&'a [u8]>,
    pub comment: Option<&'a str>,
}

/// A function that takes a frame's time, link layer, bytes and comment, and says whether to go on.
type OnFrame<'a> = dyn FnMut(Duration, LinkLayer, &[u8], Option<&str>) -> bool + 'a;

/// Calls `each` with every frame, until it returns false.
///
/// A damaged file yields its good frames and then the error.
pub fn read_packets(input: impl Read, mut each: impl FnMut(FileFrame<'_>) -> bool) -> Result<()> {
    let (mut magic, input) = peek(input)?;
    let mut input: Box<dyn Read + '_> = Box::new(input);
    // These two bytes start a gzip file.
    if let [0x1f, 0x8b, ..] = magic {
        let (inner, decoder) = peek(MultiGzDecoder::new(input))?;
        magic = inner;
        input = Box::new(decoder);
    }
    let mut frames = 0_u64;
    let mut on_frame = |time: Duration, link: LinkLayer, frame: &[u8], comment: Option<&str>| {
        frames += 1;
        each(FileFrame {
            time: Time(0) + time,
            packet: link.ip_packet(frame).map(tunnel::innermost),
            comment,
        })
    };
    let result = match u32::from_be_bytes(magic) {
        0x0a0d_0d0a => pcapng(input, &mut on_frame),
        // pcap has a magic number for each byte order, with microseconds and with nanoseconds.
        0xa1b2_c3d4 | 0xd4c3_b2a1 | 0xa1b2_3c4d | 0x4d3c_b2a1 => pcap(input, &mut on_frame),
        _ => bail!("it is not a pcap or pcapng file"),
    };
    result.map_err(|error| {
        let is_early_end = |cause: &(dyn std::error::Error + 'static)| {
            cause
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::UnexpectedEof)
        };
        if error.is::<UnknownLink>() {
            error
        } else if error.chain().any(is_early_end) {
            anyhow!("it is cut short or damaged after packet {frames}")
        } else {
            anyhow!("it is damaged after packet {frames}: {}", error.root_cause())
        }
    })
}

/// Returns the first four bytes of `input`, and a reader that still starts with them.
fn peek<R: Read>(mut input: R) -> Result<([u8; 4], impl Read)> {
    let mut magic = [0; 4];
    match input.read_exact(&mut magic) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
            bail!("it is empty, or too short to be a capture")
        }
        result => result?,
    }
    Ok((magic, Cursor::new(magic).chain(input)))
}

/// The error for a `LINKTYPE_` number that whydns cannot read.
#[derive(Debug)]
struct UnknownLink(u32);

impl std::fmt::Display for UnknownLink {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "its link type {} is none of Ethernet, raw IP, loopback and Linux cooked", self.0)
    }
}

impl std::error::Error for UnknownLink {}

/// Calls `each` with every frame of a pcap file, until it returns false.
fn pcap(input: impl Read, each: &mut OnFrame<'_>) -> Result<()> {
    let mut reader = PcapReader::with_capacity(input, BUFFER)?;
    let header = reader.header();
    let number = u32::from(header.datalink);
    let link = LinkLayer::from_number(number).ok_or(UnknownLink(number))?;
    let nanos_per_unit =
        if header.ts_resolution == PcapTsResolution::MicroSecond { 1000 } else { 1 };
    while let Some(packet) = reader.next_raw_packet() {
        let packet = packet?;
        let nanos = u64::from(packet.ts_frac) * nanos_per_unit;
        // The format has no checksum, so impossible values are the only sign that a record does not
        // start where the one before said it would.
        if nanos >= 1_000_000_000 || packet.incl_len > packet.orig_len || packet.orig_len == 0 {
            bail!("a record's header makes no sense");
        }
        if !each(Duration::new(packet.ts_sec.into(), nanos as u32), link, &packet.data, None) {
            break;
        }
    }
    Ok(())
}

/// Calls `each` with every frame of a pcapng file, until it returns false.
fn pcapng(input: impl Read, each: &mut OnFrame<'_>) -> Result<()> {
    let mut input = BufReader::new(input);
    let mut blocks = Blocks::default();
    let (_, mut parser) = PcapNgParser::new(blocks.next(&mut input, BUFFER)?.unwrap_or_default())?;
    let mut time = Duration::ZERO;
    let mut unknown = None;
    while let Some(bytes) = blocks.next(&mut input, BUFFER)? {
        let (_, block) = parser.next_block(bytes)?;
        let mut comment = None;
        let (interface, data) = match &block {
            Block::EnhancedPacket(packet) => {
                time = packet.timestamp;
                comment = packet.options.iter().find_map(|option| match option {
                    EnhancedPacketOption::Common(CommonOption::Comment(text)) => Some(&**text),
                    _ => None,
                });
                (packet.interface_id as usize, &packet.data)
            }
            Block::Packet(packet) => {
                time = packet.timestamp;
                (packet.interface_id.into(), &packet.data)
            }
            // This block has no timestamp, so it takes that of the packet before it.
            Block::SimplePacket(packet) => (0, &packet.data),
            _ => continue,
        };
        let description =
            parser.state().interfaces().get(interface).context("a packet names no interface")?;
        let number = u32::from(description.linktype);
        match LinkLayer::from_number(number) {
            Some(link) if !each(time, link, data, comment) => break,
            Some(_) => {}
            // The error is kept for the end, because the file's other interfaces are still worth
            // reading.
            None => unknown = Some(UnknownLink(number)),
        }
    }
    unknown.map_or(Ok(()), |link| Err(link.into()))
}
