//! Runs one of the targets in `whydns::fuzz` under libFuzzer.
//!
//! `FUZZ_TARGET` names the target, and its seeds are first written to the directory `FUZZ_CORPUS`.
//! `cargo xtask fuzz` sets both.

#![no_main]

use std::{env, fs, sync::LazyLock};

use whydns::fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).expect("FUZZ_TARGET names no target")
});

libfuzzer_sys::fuzz_target!(
    init: {
        let corpus = env::var("FUZZ_CORPUS").expect("FUZZ_CORPUS is not set");
        for (number, seed) in (TARGET.seeds)().iter().enumerate() {
            fs::write(format!("{corpus}/seed-{number}"), seed).expect("cannot write a seed");
        }
    },
    |input: &[u8]| (TARGET.run)(input)
);
