//! Cuts a pcapng file into blocks, and mends the text in them that the parser would refuse.
//!
//! The format says that comments and names are UTF-8, but tools and people write whatever they have.

use std::io::{BufRead, Read};

use anyhow::{Result, ensure};

const SECTION: u32 = 0x0a0d_0d0a;
const INTERFACE: u32 = 1;
const OLD_PACKET: u32 = 2;
const SIMPLE_PACKET: u32 = 3;
const PACKET: u32 = 6;
/// The length of a block's type, its length and its first word, which every block has.
const HEAD: usize = 12;

#[derive(Default)]
pub struct Blocks {
    is_big_endian: bool,
    bytes: Vec<u8>,
}

impl Blocks {
    /// Reads up to the next block that is a packet or describes packets, of at most `limit` bytes.
    pub fn next(&mut self, input: &mut impl BufRead, limit: usize) -> Result<Option<&[u8]>> {
        while !input.fill_buf()?.is_empty() {
            self.bytes.resize(HEAD, 0);
            input.read_exact(&mut self.bytes)?;
            if self.number(0, 4) == Some(SECTION as usize) {
                self.is_big_endian = self.bytes[8] == 0x1a;
            }
            let length = self.number(4, 4).unwrap_or(0);
            ensure!((HEAD..=limit).contains(&length), "a block's length makes no sense");
            self.bytes.resize(length, 0);
            Read::read_exact(input, &mut self.bytes[HEAD..])?;
            // Each kind has its options at some offset, and these codes for the ones that are text.
            let (options, texts): (_, &[usize]) = match self.number(0, 4).unwrap_or(0) as u32 {
                SECTION => (24, &[1, 2, 3, 4]),
                INTERFACE => (16, &[1, 2, 3, 12, 15]),
                PACKET | OLD_PACKET => {
                    (28 + self.number(20, 4).unwrap_or(0).next_multiple_of(4), &[1])
                }
                SIMPLE_PACKET => (length, &[]),
                _ => continue,
            };
            self.mend(options, texts);
            return Ok(Some(&self.bytes));
        }
        Ok(None)
    }

    fn number(&self, at: usize, width: usize) -> Option<usize> {
        let bytes = self.bytes.get(at..at + width)?.iter();
        let shift_in = |number, byte: &u8| number << 8 | usize::from(*byte);
        Some(if self.is_big_endian {
            bytes.fold(0, shift_in)
        } else {
            bytes.rev().fold(0, shift_in)
        })
    }

    /// Replaces each byte that is not ASCII in the options from `at` on whose codes are `texts`.
    fn mend(&mut self, mut at: usize, texts: &[usize]) -> Option<()> {
        // The block ends with its length again, which is no option.
        while at + 4 < self.bytes.len() {
            let is_text = texts.contains(&self.number(at, 2)?);
            let length = self.number(at + 2, 2)?;
            let value = self.bytes.get_mut(at + 4..at + 4 + length)?;
            value
                .iter_mut()
                .filter(|byte| is_text && !byte.is_ascii())
                .for_each(|byte| *byte = b'?');
            at += 4 + length.next_multiple_of(4);
        }
        Some(())
    }
}
