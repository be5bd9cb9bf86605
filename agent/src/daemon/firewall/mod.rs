//! Works out which firewall rules a packet meets, by following it through the ruleset of the calling
//! thread's network namespace. It only reads, and it needs neither counters nor `nft` nor `iptables`.
//!
//! A condition that cannot be evaluated, such as an ipset, is followed both ways. So the result lists
//! every rule that may end the packet, and says of each how sure that is.

mod expressions;
mod legacy;
mod nftables;
mod packet;
mod ruleset;
mod walk;
mod words;
mod xtables;

use anyhow::{Context, Result};
use whydns_core::facts::routing::RoutingTables;
use whydns_diagnose::model::firewall::{FirewallTool, FirewallTrace, FlowPacket};

use self::{legacy::LegacyTable, nftables::NftTable, packet::Passage, ruleset::Table};

/// The largest table of iptables-legacy that is read just to see whether it has changed.
const MAX_COMPARED: usize = 4 << 20;

pub fn trace(flow: FlowPacket, routes: &dyn RoutingTables) -> Result<FirewallTrace> {
    let is_v4 = flow.client.ip.is_ipv4();
    let nft = NftTable::all(is_v4).context("nftables cannot be read")?;
    let legacy = LegacyTable::all(is_v4).context("iptables-legacy cannot be read")?;
    let tables: Vec<&dyn Table> =
        nft.iter().map(|it| it as _).chain(legacy.iter().map(|it| it as _)).collect();
    walk::through(&tables, &Passage::new(flow, routes))
}

/// A line for each rule and each policy to drop, apart from those of kube-proxy and the CNI.
pub fn lines() -> Result<Vec<String>> {
    let mut lines = Vec::new();
    for is_v4 in [true, false] {
        for table in NftTable::all(is_v4)? {
            // Both families list the tables of `inet`.
            if is_v4 || table.tool() != FirewallTool::NftInet {
                lines.extend(lines_of(&table)?);
            }
        }
        for table in LegacyTable::up_to(MAX_COMPARED, is_v4)? {
            lines.extend(lines_of(&table)?);
        }
    }
    Ok(lines)
}

fn lines_of(table: &dyn Table) -> Result<Vec<String>> {
    if words::is_routine(table.name()) {
        return Ok(Vec::new());
    }
    let place = |chain: &str| format!("{} {} {chain}", table.tool(), table.name());
    let dropping = table.base_chains().iter().filter(|it| it.drops);
    let mut lines = Vec::from_iter(dropping.map(|it| format!("{}: policy drop", place(&it.name))));
    for chain in table.own_chains() {
        lines.extend(
            table
                .rules(&chain)?
                .iter()
                .filter_map(|rule| words::line(&place(&chain), &table.words(rule))),
        );
    }
    Ok(lines)
}
