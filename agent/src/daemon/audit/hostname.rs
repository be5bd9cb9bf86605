//! Asks the node's own resolver for the node's own name. This is the only lookup that `check`
//! makes.

use std::time::Duration;

use whydns_core::{phrases::listed, wire::printable};

use crate::protocol::audit::{Grade, Item};

/// How long the lookup may take. It is just over the five seconds that glibc gives each nameserver.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(6);

/// Looks up the node's host name, and grades the result.
pub async fn resolves() -> Item {
    let name = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    let shown = printable(&name);
    let lookup = tokio::net::lookup_host((name.as_str(), 0));
    let (grade, message) = match tokio::time::timeout(LOOKUP_TIMEOUT, lookup).await {
        Ok(Ok(addresses)) => (
            Grade::Ok,
            format!("{shown} resolves to {}", listed(addresses.map(|address| address.ip()))),
        ),
        // Many healthy nodes have a name that no resolver knows.
        Ok(Err(error)) if !error.to_string().contains("Temporary failure") => (
            Grade::Note,
            format!(
                "{shown} does not resolve. If the node cannot join an EKS cluster, check the VPC's DNS hostnames setting and its DHCP options"
            ),
        ),
        _ => (
            Grade::Fault,
            format!("{shown} cannot be looked up: the node's own resolver gives no answer"),
        ),
    };
    Item::new("hostname", grade, message)
}
