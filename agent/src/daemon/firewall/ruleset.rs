//! What nftables and iptables have in common: tables of chains of rules, each of which gives a verdict.

use std::io;

use whydns_diagnose::model::firewall::{FirewallTool, RuleAction, RuleFit};

use super::packet::{Hook, Marks, Packet};

pub trait Table {
    fn name(&self) -> &str;
    fn tool(&self) -> FirewallTool;
    fn base_chains(&self) -> &[BaseChain];
    /// The rules of a chain, in the form that [`Self::evaluate`] takes.
    fn rules(&self, chain: &str) -> io::Result<Vec<Vec<u8>>>;
    fn evaluate(&self, rule: &[u8], evaluation: &mut Evaluation<'_>);
    /// The chains that neither kube-proxy nor a CNI keeps.
    fn own_chains(&self) -> Vec<String>;
    fn words(&self, rule: &[u8]) -> Vec<String>;
}

/// A chain that is attached to a hook.
pub struct BaseChain {
    pub name: String,
    pub hook: Hook,
    pub priority: i32,
    /// A NAT chain sees only the first packet of a flow.
    pub is_nat: bool,
    /// Whether its policy is to drop, and how many packets have met that policy.
    pub drops: bool,
    pub packets: Option<u64>,
}

#[derive(Clone)]
pub enum Verdict {
    Continue,
    Accept,
    Return,
    Jump(String),
    Goto(String),
    Act(RuleAction),
}

/// One rule at work on one packet.
pub struct Evaluation<'a> {
    pub packet: &'a Packet<'a>,
    pub marks: Marks,
    pub fit: RuleFit,
    pub verdict: Verdict,
    pub handle: Option<u64>,
    pub comment: Option<String>,
    pub packets: Option<u64>,
}

impl<'a> Evaluation<'a> {
    pub fn new(packet: &'a Packet<'a>, marks: Marks) -> Self {
        Self {
            packet,
            marks,
            fit: RuleFit::Always,
            verdict: Verdict::Continue,
            handle: None,
            comment: None,
            packets: None,
        }
    }

    /// Takes in one condition, which is `None` if it cannot be evaluated.
    pub fn require(&mut self, holds: Option<bool>, is_negated: bool) {
        self.weaken(match holds {
            Some(holds) if holds != is_negated => RuleFit::Always,
            Some(_) => RuleFit::Never,
            None => RuleFit::Unknown,
        });
    }

    pub fn weaken(&mut self, fit: RuleFit) {
        self.fit = self.fit.max(fit);
    }

    /// Changes the marks, as far as the conditions so far have held.
    pub fn change(&mut self, change: impl FnOnce(&mut Marks)) {
        let mut changed = self.marks;
        change(&mut changed);
        self.marks = match self.fit {
            RuleFit::Always => changed,
            RuleFit::Sometimes | RuleFit::Unknown => changed.or_else(self.marks),
            RuleFit::Never => self.marks,
        };
    }
}

/// The text before the first NUL.
pub fn c_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}
