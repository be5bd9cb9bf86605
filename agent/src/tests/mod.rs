//! Tests that span several modules. None needs root or a network: the agents in them run on the
//! core's virtual clock, and are asked in this process.

mod answers;
pub mod api_server;
mod busy_node;
mod causes;
mod completeness;
mod day;
mod fleet;
mod layers;
mod merging;
mod recording;
mod review;
mod traces;
mod versions;

use std::io;

use crate::render::paint::Paint;

const PLAIN: Paint = Paint::PLAIN;

/// The text that `print` makes of `answer`.
fn text<T>(print: impl FnOnce(&mut Vec<u8>, Paint, &T) -> io::Result<()>, answer: &T) -> String {
    let mut out = Vec::new();
    print(&mut out, PLAIN, answer).unwrap();
    String::from_utf8(out).unwrap()
}
