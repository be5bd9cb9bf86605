//! Runs the expressions of one nftables rule, as the kernel's register machine would. An attribute's
//! number is its place in its expression's enum in
//! <https://github.com/torvalds/linux/blob/v6.12/include/uapi/linux/netfilter/nf_tables.h>.

use std::{cmp::Ordering, io};

use nix::{libc, net::if_::if_nametoindex};
use whydns_core::correlate::Direction;
use whydns_diagnose::model::firewall::{RuleAction, RuleFit};

use super::{
    packet::{Byte, equals, known, known_word, octets, values},
    ruleset::{Evaluation, Verdict, c_text},
    xtables::{apply_target, test_match},
};
use crate::daemon::node::nfnetlink::Attributes;

const VERDICT_REGISTER: u32 = 0;
/// The bit of `ct status` that says that the destination has been translated.
const DESTINATION_TRANSLATED: u32 = 0x20;

pub trait Sets {
    fn key_length(&self, set: &str) -> Option<usize>;
    /// The attributes of the element that has `key`, if one does.
    fn find(&self, set: &str, key: &[u8]) -> io::Result<Option<Vec<u8>>>;
}

pub fn run(expressions: Attributes<'_>, sets: &dyn Sets, rule: &mut Evaluation<'_>) {
    let mut machine = Machine { rule, sets, registers: [Byte::UNKNOWN; 64], has_drawn_lots: false };
    for (_, expression) in expressions.each() {
        let expression = Attributes(expression);
        let name = c_text(expression.bytes(1).unwrap_or_default());
        if machine.step(&name, expression.nested(2).unwrap_or(Attributes(&[]))).is_none() {
            machine.registers.fill(Byte::UNKNOWN);
            machine.rule.weaken(RuleFit::Unknown);
        }
        if machine.rule.fit == RuleFit::Never {
            break;
        }
    }
}

struct Machine<'a, 'b> {
    rule: &'a mut Evaluation<'b>,
    sets: &'a dyn Sets,
    registers: [Byte; 64],
    /// Whether the value that was last loaded is unknown only because it is random.
    has_drawn_lots: bool,
}

/// Where a register starts. There are four of 16 bytes, and the same memory as sixteen of 4 bytes.
fn offset(register: u32) -> Option<usize> {
    match register as usize {
        wide @ 1..=4 => Some((wide - 1) * 16),
        narrow @ 8..=23 => Some((narrow - 8) * 4),
        _ => None,
    }
}

pub fn data(attributes: Attributes<'_>, kind: u16) -> Option<&[u8]> {
    attributes.nested(kind)?.bytes(1)
}

pub fn verdict(data: Attributes<'_>) -> Option<Verdict> {
    let verdict = data.nested(2)?;
    let chain = || verdict.bytes(2).map(c_text);
    Some(match verdict.u32(1)?.cast_signed() {
        libc::NF_DROP => Verdict::Act(RuleAction::Drop),
        libc::NF_ACCEPT => Verdict::Accept,
        libc::NFT_CONTINUE | libc::NFT_BREAK => Verdict::Continue,
        libc::NFT_JUMP => Verdict::Jump(chain()?),
        libc::NFT_GOTO => Verdict::Goto(chain()?),
        libc::NFT_RETURN => Verdict::Return,
        _ => Verdict::Act(RuleAction::Delegate),
    })
}

impl Machine<'_, '_> {
    fn read(&self, register: u32, length: usize) -> Option<Vec<Byte>> {
        Some(self.registers.get(offset(register)?..)?.get(..length)?.into())
    }

    /// The kernel pads a value with zeros to a multiple of four bytes.
    fn write(&mut self, register: u32, mut bytes: Vec<Byte>) -> Option<()> {
        bytes.resize(bytes.len().next_multiple_of(4), Byte::partly(0, 0xff));
        self.registers
            .get_mut(offset(register)?..)?
            .get_mut(..bytes.len())?
            .copy_from_slice(&bytes);
        Some(())
    }

    /// Loads a value of the packet, which may be unknown.
    fn load(&mut self, register: u32, value: Option<Vec<Byte>>) -> Option<()> {
        self.has_drawn_lots = false;
        let Some(value) = value else {
            // Its length is not known either, so all that follows the register's start is lost.
            self.registers[offset(register)?..].fill(Byte::UNKNOWN);
            return Some(());
        };
        self.write(register, value)
    }

    fn require(&mut self, holds: Option<bool>, is_negated: bool) {
        if holds.is_none() && self.has_drawn_lots {
            self.rule.weaken(RuleFit::Sometimes);
        } else {
            self.rule.require(holds, is_negated);
        }
    }

    /// Returns `None` for an expression that is not understood.
    fn step(&mut self, name: &str, it: Attributes<'_>) -> Option<()> {
        match name {
            "payload" => return self.payload(it),
            "meta" => return self.meta(it),
            "ct" => return self.conntrack(it),
            "fib" => return self.fib(it),
            "cmp" => return self.compare(it),
            "lookup" => return self.look_up(it),
            "immediate" if it.u32(1)? == VERDICT_REGISTER => {
                self.rule.verdict = verdict(it.nested(2)?)?
            }
            "immediate" => self.write(it.u32(1)?, known(data(it, 2)?))?,
            "bitwise" => {
                let bytes = self.read(it.u32(1)?, it.u32(3)? as usize)?;
                let operands = data(it, 4)?.iter().zip(data(it, 5)?);
                self.write(
                    it.u32(2)?,
                    bytes
                        .iter()
                        .zip(operands)
                        .map(|(byte, (&mask, &xor))| byte.masked(mask, xor))
                        .collect(),
                )?;
            }
            "byteorder" => {
                let mut bytes = self.read(it.u32(1)?, it.u32(4)? as usize)?;
                bytes.chunks_mut(it.u32(5)?.max(1) as usize).for_each(<[Byte]>::reverse);
                self.write(it.u32(2)?, bytes)?;
            }
            "range" => {
                let range = data(it, 3)?..=data(it, 4)?;
                let value = values(&self.read(it.u32(1)?, range.start().len())?);
                self.require(value.map(|value| range.contains(&&value[..])), it.u32(2)? == 1);
            }
            "numgen" | "hash" => {
                self.load(it.u32(if name == "hash" { 2 } else { 1 })?, None)?;
                self.has_drawn_lots = true;
            }
            "match" => test_match(&c_text(it.bytes(1)?), it.u32(2)?, it.bytes(3)?, self.rule),
            "target" => apply_target(&c_text(it.bytes(1)?), it.u32(2)?, it.bytes(3)?, self.rule),
            "counter" => self.rule.packets = it.u64(2),
            "objref" if it.u32(1) == Some(1) => {}
            "limit" | "quota" | "connlimit" | "objref" => self.rule.weaken(RuleFit::Sometimes),
            "notrack" => self.rule.change(|marks| marks.is_tracked = Some(false)),
            "reject" => self.rule.verdict = Verdict::Act(RuleAction::Reject),
            "queue" => self.rule.verdict = Verdict::Act(RuleAction::Delegate),
            "nat" if it.u32(1)? == libc::NFT_NAT_SNAT as u32 => {
                self.rule.verdict = Verdict::Act(RuleAction::Masquerade)
            }
            "nat" | "redir" => self.rule.verdict = Verdict::Act(RuleAction::Translate),
            "masq" => self.rule.verdict = Verdict::Act(RuleAction::Masquerade),
            "log" | "last" | "flow_offload" => {}
            _ => return None,
        }
        Some(())
    }

    fn payload(&mut self, it: Attributes<'_>) -> Option<()> {
        let header = match it.u32(2)?.cast_signed() {
            libc::NFT_PAYLOAD_NETWORK_HEADER => self.rule.packet.network_header(),
            libc::NFT_PAYLOAD_TRANSPORT_HEADER => self.rule.packet.transport_header(),
            _ => Vec::new(),
        };
        let (start, length) = (it.u32(3)? as usize, it.u32(4)?.min(64) as usize);
        let bytes =
            (start..start + length).map(|at| header.get(at).copied().unwrap_or(Byte::UNKNOWN));
        self.load(it.u32(1)?, Some(bytes.collect()))
    }

    fn meta(&mut self, it: Attributes<'_>) -> Option<()> {
        let key = it.u32(2)?.cast_signed();
        if let Some(source) = it.u32(3) {
            let value = self.read(source, 4)?.try_into().ok()?;
            if key == libc::NFT_META_MARK {
                self.rule.change(|marks| marks.mark = value);
            }
            return Some(());
        }
        let packet = self.rule.packet;
        let is_v4 = packet.source.ip.is_ipv4();
        let name = |name: &str| known(format!("{name:\0<16}").as_bytes());
        let index = |name: &str| known_word(if_nametoindex(name).unwrap_or_default()).into();
        let value = match key {
            libc::NFT_META_PROTOCOL => Some(known(if is_v4 { &[0x08, 0] } else { &[0x86, 0xdd] })),
            libc::NFT_META_NFPROTO => {
                Some(known(&[if is_v4 { libc::NFPROTO_IPV4 } else { libc::NFPROTO_IPV6 } as u8]))
            }
            libc::NFT_META_L4PROTO => Some(known(&[packet.protocol()])),
            libc::NFT_META_PKTTYPE => Some(known(&[libc::PACKET_HOST])),
            libc::NFT_META_MARK => Some(self.rule.marks.mark.into()),
            libc::NFT_META_IIFNAME => packet.entry.map(name),
            libc::NFT_META_OIFNAME => packet.exit.map(name),
            libc::NFT_META_IIF => packet.entry.map(index),
            libc::NFT_META_OIF => packet.exit.map(index),
            _ => None,
        };
        self.load(it.u32(1)?, value)?;
        self.has_drawn_lots = key == libc::NFT_META_PRANDOM;
        Some(())
    }

    fn conntrack(&mut self, it: Attributes<'_>) -> Option<()> {
        let key = it.u32(2)?.cast_signed();
        if let Some(source) = it.u32(4) {
            let value = self.read(source, 4)?.try_into().ok()?;
            if key == libc::NFT_CT_MARK {
                self.rule.change(|marks| marks.connection_mark = value);
            }
            return Some(());
        }
        let packet = self.rule.packet;
        if key == libc::NFT_CT_STATE {
            return self.load(it.u32(1)?, Some(packet.state(&self.rule.marks).into()));
        }
        // Any other key ends the rule for a packet that has no connection.
        let has_one =
            if packet.is_after_conntrack { self.rule.marks.is_tracked } else { Some(false) };
        self.rule.require(has_one, false);
        let flow = packet.flow;
        let replying = if packet.is_translated { flow.server } else { flow.asked };
        let value = match (key, it.bytes(3)) {
            (libc::NFT_CT_DIRECTION, _) => {
                Some(known(&[(flow.direction == Direction::Reply).into()]))
            }
            (libc::NFT_CT_STATUS, _) => {
                let status = if packet.is_translated { DESTINATION_TRANSLATED } else { 0 };
                Some(
                    status
                        .to_ne_bytes()
                        .into_iter()
                        .zip(DESTINATION_TRANSLATED.to_ne_bytes())
                        .map(|(value, known)| Byte::partly(value, known))
                        .collect(),
                )
            }
            (libc::NFT_CT_MARK, _) => Some(self.rule.marks.connection_mark.into()),
            (libc::NFT_CT_PROTOCOL, _) => Some(known(&[packet.protocol()])),
            (libc::NFT_CT_DST_IP | libc::NFT_CT_DST_IP6, Some([0])) => {
                Some(known(&octets(flow.asked.ip)))
            }
            (libc::NFT_CT_PROTO_DST, Some([0])) => Some(known(&flow.asked.port.to_be_bytes())),
            (libc::NFT_CT_PROTO_SRC, Some([1])) => Some(known(&replying.port.to_be_bytes())),
            _ => None,
        };
        self.load(it.u32(1)?, value)
    }

    fn fib(&mut self, it: Attributes<'_>) -> Option<()> {
        const ADDRESS_TYPE: u32 = 3;
        let packet = self.rule.packet;
        let ip = match (it.u32(2)?, it.u32(3)?) {
            (ADDRESS_TYPE, 1) => Some(packet.source.ip),
            (ADDRESS_TYPE, 2) => Some(packet.destination.ip),
            _ => None,
        };
        self.load(it.u32(1)?, ip.map(|ip| known_word(packet.address_type(ip).into()).into()))
    }

    fn compare(&mut self, it: Attributes<'_>) -> Option<()> {
        let wanted = data(it, 3)?;
        let bytes = self.read(it.u32(1)?, wanted.len())?;
        let is = |ordering| values(&bytes).map(|value| value[..].cmp(wanted) == ordering);
        let (holds, is_negated) = match it.u32(2)?.cast_signed() {
            libc::NFT_CMP_EQ => (equals(&bytes, wanted), false),
            libc::NFT_CMP_NEQ => (equals(&bytes, wanted), true),
            libc::NFT_CMP_LT => (is(Ordering::Less), false),
            libc::NFT_CMP_GTE => (is(Ordering::Less), true),
            libc::NFT_CMP_GT => (is(Ordering::Greater), false),
            libc::NFT_CMP_LTE => (is(Ordering::Greater), true),
            _ => return None,
        };
        self.require(holds, is_negated);
        Some(())
    }

    fn look_up(&mut self, it: Attributes<'_>) -> Option<()> {
        let set = c_text(it.bytes(1)?);
        let key =
            self.sets.key_length(&set).and_then(|length| values(&self.read(it.u32(2)?, length)?));
        let found = key.and_then(|key| self.sets.find(&set, &key).ok());
        self.require(
            found.as_ref().map(Option::is_some),
            it.u32(5).is_some_and(|flags| flags & 1 != 0),
        );
        let value = found.as_ref().and_then(|element| Attributes(element.as_ref()?).nested(2));
        match it.u32(3) {
            Some(VERDICT_REGISTER) => {
                self.rule.verdict =
                    value.and_then(verdict).unwrap_or(Verdict::Act(RuleAction::Delegate))
            }
            Some(register) => self.load(register, value.and_then(|it| it.bytes(1)).map(known))?,
            None => {}
        }
        Some(())
    }
}
