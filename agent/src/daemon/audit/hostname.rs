//! Asks the node's own resolver for the node's own name: the one lookup that `check` makes.

use std::time::Duration;

use whydns_core::{phrases::listed, wire::printable};

use crate::protocol::audit::{Grade, Item};

/// glibc gives each nameserver five seconds.
const PATIENCE: Duration = Duration::from_secs(6);

pub async fn resolves() -> Item {
    let name = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    let shown = printable(&name);
    let (status, message) = match tokio::time::timeout(
        PATIENCE,
        tokio::net::lookup_host((name.as_str(), 0)),
    )
    .await
    {
        Ok(Ok(addresses)) => {
            (Grade::Ok, format!("{shown} resolves to {}", listed(addresses.map(|it| it.ip()))))
        }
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
    Item::new("hostname", status, message)
}
