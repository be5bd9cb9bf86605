pub mod api;
pub mod audit;
pub mod backlog;
pub mod filter;
pub mod kubernetes;
pub mod stream;
pub mod subscriber;
pub mod values;
