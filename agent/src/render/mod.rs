pub mod audit;
pub mod output;
pub mod paint;
pub mod pcapng;
pub mod top;
pub mod trace;
