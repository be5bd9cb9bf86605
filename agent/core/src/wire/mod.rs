//! Bytes to DNS messages: link layers, IP, fragments and TCP streams.
//!
//! Everything here reads hostile input, and none of it does I/O.

pub mod dns;
pub mod fragments;
pub mod link;
pub mod packet;
pub mod stream;

use std::borrow::Cow;

/// `text` with everything but printable ASCII written as `\DDD` bytes, so that it cannot move a
/// terminal's cursor, start a line or reorder what is around it.
pub fn printable(text: &str) -> Cow<'_, str> {
    let plain = |byte: u8| matches!(byte, b' '..=b'~');
    if text.bytes().all(plain) {
        return text.into();
    }
    text.bytes()
        .map(|byte| if plain(byte) { char::from(byte).into() } else { format!("\\{byte:03}") })
        .collect::<String>()
        .into()
}

/// The big-endian 16-bit number at `at`.
fn word(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// The big-endian 32-bit number at `at`.
fn long(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}
