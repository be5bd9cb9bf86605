//! Evaluates iptables' matches and targets, which iptables-legacy and iptables-nft share. The offsets are
//! those of the structs in <https://github.com/torvalds/linux/tree/v6.12/include/uapi/linux/netfilter>.

use whydns_core::correlate::Direction;
use whydns_diagnose::model::firewall::{RuleAction, RuleFit};

use super::{
    packet::{Byte, ESTABLISHED, INVALID, NEW, UNTRACKED, equals, octets},
    ruleset::{Evaluation, Verdict, c_text},
};

pub fn u16_at(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

pub fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

pub fn test_match(name: &str, revision: u32, data: &[u8], rule: &mut Evaluation<'_>) {
    let understood = match (name, revision) {
        ("comment", _) => {
            rule.comment = Some(c_text(data));
            Some(())
        }
        ("limit" | "hashlimit" | "statistic" | "connlimit" | "quota", _) => {
            rule.weaken(RuleFit::Sometimes);
            Some(())
        }
        ("nfacct", _) => Some(()),
        ("udp", _) => ports(data, 8, rule),
        ("tcp", _) => tcp(data, rule),
        ("multiport", 1) => multiport(data, rule),
        ("conntrack", 2 | 3) => conntrack(data, revision, rule),
        ("state", _) => u32_at(data, 0).map(|mask| rule.require(is_in_state(mask, rule), false)),
        ("mark", 1) => mark(rule.marks.mark, data, rule),
        ("connmark", 1) => mark(rule.marks.connection_mark, data, rule),
        ("addrtype", 1) => address_type(data, rule),
        ("iprange", 1) => ip_range(data, rule),
        _ => None,
    };
    if understood.is_none() {
        rule.weaken(RuleFit::Unknown);
    }
}

pub fn apply_target(name: &str, revision: u32, data: &[u8], rule: &mut Evaluation<'_>) {
    match name {
        "REJECT" => rule.verdict = Verdict::Act(RuleAction::Reject),
        "NFQUEUE" => rule.verdict = Verdict::Act(RuleAction::Delegate),
        "DNAT" | "REDIRECT" | "NETMAP" => rule.verdict = Verdict::Act(RuleAction::Translate),
        "SNAT" | "MASQUERADE" => rule.verdict = Verdict::Act(RuleAction::Masquerade),
        "TPROXY" => rule.verdict = Verdict::Accept,
        "MARK" => rule.change(|marks| {
            for (at, byte) in marks.mark.iter_mut().enumerate() {
                *byte = match (revision, data.get(at), data.get(4 + at)) {
                    (2, Some(&value), Some(&mask)) => byte.masked(!mask, value),
                    _ => Byte::UNKNOWN,
                };
            }
        }),
        // It copies bits from one mark to the other, so neither is known afterwards.
        "CONNMARK" => rule.change(|marks| {
            marks.mark = [Byte::UNKNOWN; 4];
            marks.connection_mark = [Byte::UNKNOWN; 4];
        }),
        "NOTRACK" => rule.change(|marks| marks.is_tracked = Some(false)),
        "CT" if u16_at(data, 0).is_some_and(|flags| flags & 3 != 0) => {
            rule.change(|marks| marks.is_tracked = Some(false))
        }
        _ => {}
    }
}

/// The two ranges at the start of `xt_udp` and `xt_tcp`.
fn ports(data: &[u8], inversions_at: usize, rule: &mut Evaluation<'_>) -> Option<()> {
    let inversions = *data.get(inversions_at)?;
    for (side, port) in
        [rule.packet.source.port, rule.packet.destination.port].into_iter().enumerate()
    {
        let range = u16_at(data, 4 * side)?..=u16_at(data, 4 * side + 2)?;
        rule.require(Some(range.contains(&port)), inversions >> side & 1 != 0);
    }
    Some(())
}

fn tcp(data: &[u8], rule: &mut Evaluation<'_>) -> Option<()> {
    ports(data, 11, rule)?;
    let &[option, mask, flags, inversions] = data.get(8..)?.first_chunk()?;
    rule.require(Some(rule.packet.tcp_flags() & mask == flags), inversions & 4 != 0);
    (option == 0).then_some(())
}

fn multiport(data: &[u8], rule: &mut Evaluation<'_>) -> Option<()> {
    let &[sides, count] = data.first_chunk()?;
    let both = [rule.packet.source.port, rule.packet.destination.port];
    let ports = match sides {
        0 => &both[..1],
        1 => &both[1..],
        _ => &both[..],
    };
    let mut is_listed = false;
    for at in 0..usize::from(count) {
        let starts_a_range = *data.get(32 + at)? != 0;
        let range =
            u16_at(data, 2 + 2 * at)?..=u16_at(data, 2 + 2 * (at + usize::from(starts_a_range)))?;
        is_listed |= ports.iter().any(|port| range.contains(port));
    }
    rule.require(Some(is_listed), *data.get(47)? != 0);
    Some(())
}

/// `mask` has the bits of nftables' `ct state`, which `-m state` shares.
fn is_in_state(mask: u32, rule: &Evaluation<'_>) -> Option<bool> {
    let state = rule.packet.state(&rule.marks);
    let masked: Vec<_> =
        state.iter().zip(mask.to_ne_bytes()).map(|(byte, mask)| byte.masked(mask, 0)).collect();
    equals(&masked, &[0; 4]).map(|is_none| !is_none)
}

fn conntrack(data: &[u8], revision: u32, rule: &mut Evaluation<'_>) -> Option<()> {
    const STATE: u16 = 1;
    const ORIGINAL_PORT: u16 = 1 << 9;
    const REPLY_PORT: u16 = 1 << 10;
    const DIRECTION: u16 = 1 << 12;
    const ALIAS: u16 = 1 << 13;
    let (wanted, inverted) = (u16_at(data, 146)?, u16_at(data, 148)?);
    if wanted & STATE != 0 {
        let mask = u32::from(u16_at(data, 150)?);
        let [has_snat, has_dnat, has_untracked] = [6, 7, 8].map(|bit| mask >> bit & 1 != 0);
        let plain =
            mask & (INVALID | ESTABLISHED | NEW) | if has_untracked { UNTRACKED } else { 0 };
        let holds = match is_in_state(plain, rule) {
            Some(false) if has_dnat && rule.packet.is_translated => Some(true),
            Some(false) if has_snat => None,
            holds => holds,
        };
        rule.require(holds, inverted & STATE != 0);
    }
    if wanted & !(STATE | ALIAS) == 0 {
        return Some(());
    }
    if !rule.packet.is_after_conntrack || rule.marks.is_tracked != Some(true) || revision != 3 {
        return None;
    }
    let flow = rule.packet.flow;
    let replying = if rule.packet.is_translated { flow.server } else { flow.asked };
    for (flag, port, at) in
        [(ORIGINAL_PORT, flow.asked.port, 140), (REPLY_PORT, replying.port, 142)]
    {
        if wanted & flag != 0 {
            rule.require(
                Some((u16_at(data, at)?..=u16_at(data, at + 16)?).contains(&port)),
                inverted & flag != 0,
            );
        }
    }
    if wanted & DIRECTION != 0 {
        rule.require(Some(flow.direction == Direction::Query), inverted & DIRECTION != 0);
    }
    (wanted & !(STATE | ALIAS | ORIGINAL_PORT | REPLY_PORT | DIRECTION) == 0).then_some(())
}

fn mark(mark: [Byte; 4], data: &[u8], rule: &mut Evaluation<'_>) -> Option<()> {
    let masked: Vec<_> =
        mark.iter().zip(data.get(4..8)?).map(|(byte, &mask)| byte.masked(mask, 0)).collect();
    rule.require(equals(&masked, data.get(..4)?), *data.get(8)? != 0);
    Some(())
}

fn address_type(data: &[u8], rule: &mut Evaluation<'_>) -> Option<()> {
    let flags = u32_at(data, 4)?;
    // The higher flags limit the test to one interface.
    if flags > 3 {
        return None;
    }
    for (side, ip) in [rule.packet.source.ip, rule.packet.destination.ip].into_iter().enumerate() {
        let types = u16_at(data, 2 * side)?;
        if types != 0 && rule.fit != RuleFit::Never {
            rule.require(
                Some(types >> rule.packet.address_type(ip) & 1 != 0),
                flags >> side & 1 != 0,
            );
        }
    }
    Some(())
}

fn ip_range(data: &[u8], rule: &mut Evaluation<'_>) -> Option<()> {
    let flags = *data.get(64)?;
    for (side, ip) in [rule.packet.source.ip, rule.packet.destination.ip].into_iter().enumerate() {
        let ip = octets(ip);
        let bound = |at: usize| data.get(32 * side + at..)?.get(..ip.len());
        if flags >> side & 1 != 0 {
            rule.require(
                Some((bound(0)?..=bound(16)?).contains(&&ip[..])),
                flags >> (4 + side) & 1 != 0,
            );
        }
    }
    Some(())
}
