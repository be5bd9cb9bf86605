//! Reads the tables of iptables-legacy. The offsets are those of the structs in
//! <https://github.com/torvalds/linux/blob/v6.12/include/uapi/linux/netfilter_ipv4/ip_tables.h> and in
//! its twin for IPv6.

use std::{
    collections::BTreeMap,
    fs, io,
    ops::Range,
    os::fd::{AsRawFd, OwnedFd},
};

use anyhow::{Context, Result, ensure};
use nix::{
    errno::Errno,
    libc,
    sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket},
};
use whydns_diagnose::model::firewall::{FirewallTool, RuleAction};

use super::{
    packet::{DESTINATION_NAT, Hook, SOURCE_NAT, octets},
    ruleset::{BaseChain, Evaluation, Table, Verdict, c_text},
    words,
    xtables::{apply_target, test_match, u16_at, u32_at},
};
use crate::daemon::node::nfnetlink::address;

/// The kernel gives a table only as a whole. This is enough for about 60,000 rules.
const MAX_TABLE: usize = 24 << 20;
const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
/// The lengths of `ipt_getinfo`, of the head of `ipt_get_entries`, and of the head of a match or target.
const INFO: usize = 84;
const ENTRIES_HEAD: usize = 40;
const EXTENSION_HEAD: usize = 32;
/// The verdicts of the standard target. Any other is the offset of the rule to go on with.
const DROP: i32 = -1;
const ACCEPT: i32 = -2;
const QUEUE: i32 = -4;
const RETURN: i32 = -5;

/// Where the fields of a rule are, which differs between the families.
struct Layout {
    tool: FirewallTool,
    address: usize,
    flags: usize,
    goto_flag: u8,
    target_offset: usize,
    counters: usize,
}

const V4: Layout = Layout {
    tool: FirewallTool::IptablesLegacy,
    address: 4,
    flags: 82,
    goto_flag: 2,
    target_offset: 88,
    counters: 96,
};
const V6: Layout = Layout {
    tool: FirewallTool::Ip6tablesLegacy,
    address: 16,
    flags: 131,
    goto_flag: 4,
    target_offset: 140,
    counters: 152,
};

pub struct LegacyTable {
    name: String,
    layout: &'static Layout,
    entries: Vec<u8>,
    base_chains: Vec<BaseChain>,
    /// The offsets of each chain's rules, and the chains by the offset at which they start.
    chains: BTreeMap<String, Vec<Range<usize>>>,
    starts: BTreeMap<usize, String>,
}

impl LegacyTable {
    pub fn all(is_v4: bool) -> Result<Vec<Self>> {
        Self::up_to(usize::MAX, is_v4)
    }

    /// The tables that take no more than so many bytes.
    pub fn up_to(wanted_size: usize, is_v4: bool) -> Result<Vec<Self>> {
        // Asking for a table that is not in this list would create it.
        let (list, family, level, layout) = if is_v4 {
            ("/proc/thread-self/net/ip_tables_names", AddressFamily::Inet, libc::IPPROTO_IP, &V4)
        } else {
            (
                "/proc/thread-self/net/ip6_tables_names",
                AddressFamily::Inet6,
                libc::IPPROTO_IPV6,
                &V6,
            )
        };
        let mut tables = Vec::new();
        for name in fs::read_to_string(list).unwrap_or_default().lines() {
            let socket = socket(family, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::Raw)?;
            let info = get_option(&socket, level, GET_INFO, name.as_bytes(), INFO)?;
            let size = u32_at(&info, 80).unwrap_or_default() as usize;
            if size > wanted_size {
                continue;
            }
            ensure!(size <= MAX_TABLE, "the table {name} is larger than {} MiB", MAX_TABLE >> 20);
            let request = [&info[..32], &info[80..]].concat();
            let mut entries =
                get_option(&socket, level, GET_ENTRIES, &request, ENTRIES_HEAD + size)?;
            entries.drain(..ENTRIES_HEAD);
            tables.push(Self::parse(name, layout, &info, entries).context("a table is malformed")?);
        }
        Ok(tables)
    }

    fn parse(name: &str, layout: &'static Layout, info: &[u8], entries: Vec<u8>) -> Option<Self> {
        let mut base_chains = Vec::new();
        let mut starts = BTreeMap::new();
        let hooks = u32_at(info, 32)?;
        for number in (0..5).filter(|number| hooks >> number & 1 != 0) {
            let hook = Hook::from_repr(number)?;
            let policy = entries.get(u32_at(info, 56 + 4 * number)? as usize..)?;
            let chain = format!("{hook:?}").to_uppercase();
            starts.insert(u32_at(info, 36 + 4 * number)? as usize, chain.clone());
            base_chains.push(BaseChain {
                name: chain,
                hook,
                priority: priority(name, hook),
                is_nat: name == "nat",
                drops: u32_at(layout.target(policy)?.data, 0)?.cast_signed() == DROP,
                packets: layout.packets(policy),
            });
        }

        let mut chains = BTreeMap::<_, Vec<_>>::new();
        let mut at = 0;
        while at < entries.len() {
            let end = at
                + usize::from(
                    u16_at(&entries, at + layout.target_offset + 2).filter(|&length| length > 0)?,
                );
            let target = layout.target(entries.get(at..end)?)?;
            // A rule with this target holds the name of the chain that follows it.
            if target.name == "ERROR" {
                starts.insert(end, c_text(target.data));
            } else {
                chains.entry(starts.range(..=at).next_back()?.1.clone()).or_default().push(at..end);
            }
            at = end;
        }
        // A chain's last entry is its policy, or the return that every other chain ends with.
        chains.values_mut().for_each(|rules| _ = rules.pop());
        Some(Self { name: name.into(), layout, entries, base_chains, chains, starts })
    }

    fn try_to_evaluate(&self, entry: &[u8], rule: &mut Evaluation<'_>) -> Option<()> {
        let layout = self.layout;
        let packet = rule.packet;
        let &[flags, inverted] = entry.get(layout.flags..)?.first_chunk()?;
        let differs_under = |value: &[u8], at: usize, mask_at: usize| {
            Some(
                value
                    .iter()
                    .zip(entry.get(at..)?)
                    .zip(entry.get(mask_at..)?)
                    .any(|((a, b), mask)| (a ^ b) & mask != 0),
            )
        };
        let address = layout.address;
        for (side, ip) in [packet.source.ip, packet.destination.ip].into_iter().enumerate() {
            let differs = differs_under(&octets(ip), side * address, (side + 2) * address)?;
            rule.require(Some(!differs), inverted & 8 << side != 0);
        }
        for (side, name) in [packet.entry, packet.exit].into_iter().enumerate() {
            let at = 4 * address + 16 * side;
            if *entry.get(at + 32)? != 0 {
                let padded = name.map(|name| format!("{name:\0<16}"));
                let differs = padded.and_then(|name| differs_under(name.as_bytes(), at, at + 32));
                rule.require(differs.map(|differs| !differs), inverted & 1 << side != 0);
            }
        }
        let protocol = u16_at(entry, 4 * address + 64)?;
        if protocol != 0 {
            rule.require(Some(protocol == u16::from(packet.protocol())), inverted & 0x40 != 0);
        }
        let wants_a_fragment = layout.tool == FirewallTool::IptablesLegacy && flags & 1 != 0;
        if wants_a_fragment {
            rule.require(Some(false), inverted & 0x20 != 0);
        }

        for extension in layout.matches(entry)? {
            test_match(&extension.name, extension.revision, extension.data, rule);
        }
        rule.packets = layout.packets(entry);
        let target = layout.target(entry)?;
        if !target.name.is_empty() {
            apply_target(&target.name, target.revision, target.data, rule);
            return Some(());
        }
        rule.verdict = self.verdict(u32_at(target.data, 0)?, flags);
        Some(())
    }

    fn verdict(&self, verdict: u32, flags: u8) -> Verdict {
        match (verdict.cast_signed(), self.starts.get(&(verdict as usize))) {
            (DROP, _) => Verdict::Act(RuleAction::Drop),
            (ACCEPT, _) => Verdict::Accept,
            (QUEUE, _) => Verdict::Act(RuleAction::Delegate),
            (RETURN, _) => Verdict::Return,
            (_, Some(chain)) if flags & self.layout.goto_flag != 0 => Verdict::Goto(chain.clone()),
            (_, Some(chain)) => Verdict::Jump(chain.clone()),
            (_, None) => Verdict::Continue,
        }
    }

    fn try_words(&self, entry: &[u8]) -> Option<Vec<String>> {
        let length = self.layout.address;
        let &[flags, inverted] = entry.get(self.layout.flags..)?.first_chunk()?;
        let not = |bit: u8| if inverted & bit == 0 { "" } else { "!= " };
        let mut all = Vec::new();
        for (side, (end, interface)) in
            [("saddr", "iifname"), ("daddr", "oifname")].into_iter().enumerate()
        {
            let [ip, mask] = [side, side + 2].map(|at| entry.get(at * length..(at + 1) * length));
            if mask?.iter().any(|byte| *byte != 0) {
                all.push(format!(
                    "{end} {}{}",
                    not(8 << side),
                    words::of_network(address(ip?)?, mask?)
                ));
            }
            let name = c_text(entry.get(4 * length + 16 * side..)?);
            if !name.is_empty() {
                all.push(format!("{interface} {}{name}", not(1 << side)));
            }
        }
        if let protocol @ 1.. = u16_at(entry, 4 * length + 64)? as u8 {
            all.push(format!("protocol {}{}", not(0x40), words::of_protocol(protocol)));
        }
        all.extend(self.layout.matches(entry)?.iter().map(|it| words::of_match(&it.name, it.data)));
        let target = self.layout.target(entry)?;
        all.push(if target.name.is_empty() {
            words::of_verdict(&self.verdict(u32_at(target.data, 0)?, flags))
        } else {
            target.name.to_lowercase()
        });
        Some(all)
    }
}

impl Table for LegacyTable {
    fn name(&self) -> &str {
        &self.name
    }

    fn tool(&self) -> FirewallTool {
        self.layout.tool
    }

    fn base_chains(&self) -> &[BaseChain] {
        &self.base_chains
    }

    fn rules(&self, chain: &str) -> io::Result<Vec<Vec<u8>>> {
        Ok(self
            .chains
            .get(chain)
            .into_iter()
            .flatten()
            .map(|span| self.entries[span.clone()].into())
            .collect())
    }

    fn own_chains(&self) -> Vec<String> {
        self.chains.keys().filter(|it| !words::is_routine(it)).cloned().collect()
    }

    fn words(&self, entry: &[u8]) -> Vec<String> {
        self.try_words(entry).unwrap_or_default()
    }

    fn evaluate(&self, entry: &[u8], rule: &mut Evaluation<'_>) {
        if self.try_to_evaluate(entry, rule).is_none() {
            rule.require(None, false);
            rule.verdict = Verdict::Act(RuleAction::Delegate);
        }
    }
}

/// A match or a target.
struct Extension<'a> {
    name: String,
    revision: u32,
    data: &'a [u8],
}

impl<'a> Extension<'a> {
    fn at(bytes: &'a [u8]) -> Option<Self> {
        let data = bytes.get(EXTENSION_HEAD..usize::from(u16_at(bytes, 0)?))?;
        Some(Self { name: c_text(&bytes[2..31]), revision: bytes[31].into(), data })
    }
}

impl Layout {
    fn matches<'a>(&self, entry: &'a [u8]) -> Option<Vec<Extension<'a>>> {
        let mut rest =
            entry.get(self.counters + 16..usize::from(u16_at(entry, self.target_offset)?))?;
        let mut all = Vec::new();
        while !rest.is_empty() {
            let extension = Extension::at(rest)?;
            rest = &rest[EXTENSION_HEAD + extension.data.len()..];
            all.push(extension);
        }
        Some(all)
    }

    fn target<'a>(&self, entry: &'a [u8]) -> Option<Extension<'a>> {
        Extension::at(entry.get(usize::from(u16_at(entry, self.target_offset)?)..)?)
    }

    fn packets(&self, entry: &[u8]) -> Option<u64> {
        Some(u64::from_ne_bytes(*entry.get(self.counters..)?.first_chunk()?))
    }
}

fn priority(table: &str, hook: Hook) -> i32 {
    match (table, hook) {
        ("raw", _) => -300,
        ("mangle", _) => -150,
        ("nat", Hook::Prerouting | Hook::Output) => DESTINATION_NAT,
        ("nat", _) => SOURCE_NAT,
        ("security", _) => 50,
        _ => 0,
    }
}

/// Reads a socket option of `length` bytes, whose buffer must start with `request`.
#[expect(unsafe_code, reason = "no library wraps an option that the kernel both reads and writes")]
fn get_option(
    socket: &OwnedFd,
    level: i32,
    option: i32,
    request: &[u8],
    length: usize,
) -> nix::Result<Vec<u8>> {
    let mut buffer = request.to_vec();
    buffer.resize(length, 0);
    let mut length = length as libc::socklen_t;
    // SAFETY: the buffer has `length` bytes, and the kernel writes no more than that.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            level,
            option,
            buffer.as_mut_ptr().cast(),
            &raw mut length,
        )
    };
    Errno::result(result).map(|_| buffer)
}
