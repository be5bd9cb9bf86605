//! Turns captured bytes into DNS messages, by way of link layers, IP, fragments and TCP streams.
//!
//! Everything here must expect hostile input, and none of it does I/O.

pub mod dns;
pub mod fragments;
pub mod link;
mod name;
pub mod packet;
pub mod stream;
pub mod tunnel;

use std::borrow::Cow;

/// Escapes every byte of `text` that is not printable ASCII as `\DDD`, so that the text cannot move
/// a terminal's cursor, start a line or reorder what is around it.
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

/// Reads the big-endian 16-bit number at offset `at`, if all of it is there.
fn u16_at(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// Reads the big-endian 32-bit number at offset `at`, if all of it is there.
fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}
