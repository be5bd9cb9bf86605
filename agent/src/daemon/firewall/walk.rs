//! Follows a packet from chain to chain. Where a rule may or may not match, it goes both ways and keeps
//! what they have in common.

use anyhow::{Result, ensure};
use whydns_core::{correlate::Direction, wire::printable};
use whydns_diagnose::model::firewall::{
    FirewallOwner, FirewallRule, FirewallTrace, RuleAction, RuleFit,
};

use super::{
    packet::{Marks, Packet, Passage},
    ruleset::{BaseChain, Evaluation, Table, Verdict},
};

/// The most rules that are evaluated for one packet.
const MAX_RULES: usize = 200_000;
/// How deep chains may nest.
const MAX_DEPTH: usize = 64;
/// The most rules that are reported for one packet.
const MAX_REPORTED: usize = 32;

pub fn through(tables: &[&dyn Table], passage: &Passage<'_>) -> Result<FirewallTrace> {
    let mut trace = FirewallTrace::default();
    let mut marks = Marks::new(passage.flow.direction);
    let mut budget = MAX_RULES;
    for &hook in passage.hooks {
        let mut chains: Vec<_> = tables
            .iter()
            .flat_map(|&table| table.base_chains().iter().map(move |base| (table, base)))
            .filter(|(_, base)| base.hook == hook)
            .collect();
        chains.sort_by_key(|(_, base)| base.priority);
        let mut has_translated = false;
        for (table, base) in chains {
            let is_seen_by_nat =
                passage.flow.direction == Direction::Query && marks.is_tracked != Some(false);
            if base.is_nat && (has_translated || !is_seen_by_nat) {
                continue;
            }
            let packet = passage.at(hook, base.priority);
            let mut walk = Walk {
                table,
                base,
                packet: &packet,
                rules: &mut trace.rules,
                budget: &mut budget,
                firewall: None,
            };
            let ends = walk.chain(&base.name, marks, RuleFit::Always, 0)?;
            has_translated |=
                ends.passed.is_none() && ends.returned.is_none() && ends.translated.is_some();
            let by_policy = match ends.returned {
                Some(marks) if base.drops => {
                    let policy =
                        Evaluation { packets: base.packets, ..Evaluation::new(&packet, marks) };
                    walk.report(&base.name, None, &policy, RuleAction::Drop, RuleFit::Always);
                    None
                }
                returned => returned,
            };
            let Some(after) = either(either(ends.passed, ends.translated), by_policy) else {
                trace.is_blocked = true;
                return Ok(trace);
            };
            marks = after;
        }
    }
    Ok(trace)
}

fn either(a: Option<Marks>, b: Option<Marks>) -> Option<Marks> {
    a.into_iter().chain(b).reduce(Marks::or_else)
}

/// The ways in which a packet can leave a chain, each with its marks then.
#[derive(Default)]
struct Ends {
    returned: Option<Marks>,
    passed: Option<Marks>,
    translated: Option<Marks>,
}

struct Walk<'a> {
    table: &'a dyn Table,
    base: &'a BaseChain,
    packet: &'a Packet<'a>,
    rules: &'a mut Vec<FirewallRule>,
    budget: &'a mut usize,
    /// The host firewall whose chains the packet has passed, which owns the base chain too.
    firewall: Option<FirewallOwner>,
}

impl Walk<'_> {
    /// `reach` says how surely the packet gets to this chain.
    fn chain(
        &mut self,
        name: &str,
        mut marks: Marks,
        reach: RuleFit,
        depth: usize,
    ) -> Result<Ends> {
        ensure!(depth < MAX_DEPTH, "its chains are nested more than {MAX_DEPTH} deep");
        let owner = FirewallOwner::of(self.table.name(), name);
        self.firewall = self.firewall.or(owner.filter(|it| it.is_a_host_firewall()));
        let mut ends = Ends::default();
        for (number, rule) in (1..).zip(self.table.rules(name)?) {
            ensure!(*self.budget > 0, "the packet meets more than {MAX_RULES} rules");
            *self.budget -= 1;
            let mut rule_at_work = Evaluation::new(self.packet, marks);
            self.table.evaluate(&rule, &mut rule_at_work);
            let Evaluation { fit, packets, .. } = rule_at_work;
            // A counter at zero settles a doubt: the rule has never matched anything.
            if fit != RuleFit::Always && packets == Some(0) {
                continue;
            }
            marks = rule_at_work.marks;
            if fit == RuleFit::Never {
                continue;
            }
            let mut onward = (fit != RuleFit::Always).then_some(marks);
            match &rule_at_work.verdict {
                Verdict::Continue => onward = Some(marks),
                Verdict::Accept => ends.passed = either(ends.passed, Some(marks)),
                Verdict::Return => ends.returned = either(ends.returned, Some(marks)),
                &Verdict::Act(action) => {
                    self.report(name, Some(number), &rule_at_work, action, reach);
                    match action {
                        RuleAction::Drop | RuleAction::Reject => {}
                        RuleAction::Delegate => ends.passed = either(ends.passed, Some(marks)),
                        RuleAction::Translate | RuleAction::Masquerade => {
                            ends.translated = either(ends.translated, Some(marks))
                        }
                    }
                }
                Verdict::Jump(target) | Verdict::Goto(target) => {
                    let inner = self.chain(target, marks, reach.max(fit), depth + 1)?;
                    ends.passed = either(ends.passed, inner.passed);
                    ends.translated = either(ends.translated, inner.translated);
                    if matches!(rule_at_work.verdict, Verdict::Jump(_)) {
                        onward = either(onward, inner.returned);
                    } else {
                        ends.returned = either(ends.returned, inner.returned);
                    }
                }
            }
            let Some(onward) = onward else { return Ok(ends) };
            marks = onward;
        }
        ends.returned = either(ends.returned, Some(marks));
        Ok(ends)
    }

    fn report(
        &mut self,
        chain: &str,
        number: Option<usize>,
        rule: &Evaluation<'_>,
        action: RuleAction,
        reach: RuleFit,
    ) {
        let (tool, table, chain) =
            (self.table.tool(), printable(self.table.name()), printable(chain));
        let fit = rule.fit.max(reach);
        let is_it = |it: &&mut FirewallRule| {
            (it.tool, &*it.table, &*it.chain, it.number) == (tool, &table, &chain, number)
        };
        if let Some(known) = self.rules.iter_mut().find(is_it) {
            known.fit = known.fit.min(fit);
            return;
        }
        // A Service with many endpoints must leave room for the rule that drops.
        let room = if action.is_nat() { MAX_REPORTED / 2 } else { MAX_REPORTED };
        if self.rules.len() < room {
            self.rules.push(FirewallRule {
                tool,
                owner: FirewallOwner::of(&table, &chain).or(self.firewall),
                table: table.into(),
                base_chain: printable(&self.base.name).into(),
                chain: chain.into(),
                is_after_conntrack: self.packet.is_after_conntrack
                    && rule.marks.is_tracked == Some(true),
                number,
                handle: rule.handle,
                comment: rule.comment.as_deref().map(|text| printable(text).into()),
                action,
                fit,
                packets: rule.packets,
            });
        }
    }
}
