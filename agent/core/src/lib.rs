pub mod correlate;
pub mod diagnose;
pub mod engine;
pub mod facts;
pub mod history;
pub mod phrases;
pub mod record;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
pub mod time;
pub mod wire;
