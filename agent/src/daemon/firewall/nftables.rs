//! Reads nftables' tables over netlink, one chain at a time. The numbers are those of
//! <https://github.com/torvalds/linux/blob/v6.12/include/uapi/linux/netfilter/nf_tables.h>.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
    path::Path,
    sync::OnceLock,
};

use nix::libc;
use whydns_diagnose::model::firewall::FirewallTool;

use super::{
    expressions::{self, Sets},
    packet::Hook,
    ruleset::{BaseChain, Evaluation, Table, c_text},
    words,
};
use crate::daemon::node::nfnetlink::{self, Attributes, attribute};

const GET_TABLE: u16 = 10 << 8 | 1;
const GET_CHAIN: u16 = 10 << 8 | 4;
const GET_RULE: u16 = 10 << 8 | 7;
const GET_SET: u16 = 10 << 8 | 10;
const GET_ELEMENT: u16 = 10 << 8 | 13;

/// Every request names its table in the first attribute, and its chain or set in the second.
const TABLE: u16 = 1;
const IN_TABLE: u16 = 2;
const TABLE_FLAGS: u16 = 2;
const DORMANT: u32 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const CHAIN_TYPE: u16 = 7;
const CHAIN_COUNTERS: u16 = 8;
const RULE_HANDLE: u16 = 3;
const RULE_EXPRESSIONS: u16 = 4;
const RULE_USER_DATA: u16 = 7;
const SET_KEY_LENGTH: u16 = 5;
const ELEMENTS: u16 = 3;
const ELEMENT_KEY: u16 = 1;
const ELEMENT_FLAGS: u16 = 3;
const CATCH_ALL: u32 = 2;

pub struct NftTable {
    name: String,
    family: u8,
    base_chains: Vec<BaseChain>,
    own_chains: Vec<String>,
}

impl NftTable {
    pub fn all(is_v4: bool) -> io::Result<Vec<Self>> {
        let mut tables = Vec::new();
        if !is_loaded()? {
            return Ok(tables);
        }
        for family in
            [libc::NFPROTO_INET, if is_v4 { libc::NFPROTO_IPV4 } else { libc::NFPROTO_IPV6 }]
        {
            let family = family as u8;
            let chains = nfnetlink::dump(GET_CHAIN, family, &[])?;
            for table in nfnetlink::dump(GET_TABLE, family, &[])? {
                let table = Attributes(&table);
                if table.u32(TABLE_FLAGS).is_some_and(|flags| flags & DORMANT != 0) {
                    continue;
                }
                let own = chains
                    .iter()
                    .map(|it| Attributes(it))
                    .filter(|it| it.bytes(TABLE) == table.bytes(TABLE));
                let name = c_text(table.bytes(TABLE).unwrap_or_default());
                tables.push(Self {
                    name,
                    family,
                    own_chains: own
                        .clone()
                        .filter_map(|it| it.bytes(CHAIN_NAME))
                        .map(c_text)
                        .filter(|it| !words::is_routine(it))
                        .collect(),
                    base_chains: own.filter_map(base_chain).collect(),
                });
            }
        }
        Ok(tables)
    }

    /// The attributes that name a chain or a set of this table.
    fn naming(&self, name: &str) -> Vec<u8> {
        [(TABLE, &*self.name), (IN_TABLE, name)]
            .map(|(kind, text)| attribute(kind, format!("{text}\0").as_bytes()))
            .concat()
    }

    fn element(&self, set: &str, description: &[u8]) -> io::Result<Vec<u8>> {
        let request = [self.naming(set), attribute(ELEMENTS, &attribute(1, description))].concat();
        let answer = nfnetlink::get(GET_ELEMENT, self.family, &request)?;
        let first = Attributes(&answer).nested(ELEMENTS).and_then(|list| list.bytes(1));
        Ok(first.ok_or(io::ErrorKind::InvalidData)?.into())
    }
}

/// Asking a kernel without nftables would load the module.
fn is_loaded() -> io::Result<bool> {
    // The list of symbols is slow to read, and shows whether it is built in.
    static IS_BUILT_IN: OnceLock<bool> = OnceLock::new();
    if Path::new("/sys/module/nf_tables").exists() {
        return Ok(true);
    }
    let mut symbols = BufReader::new(File::open("/proc/kallsyms")?).lines().map_while(Result::ok);
    Ok(*IS_BUILT_IN.get_or_init(|| symbols.any(|line| line.contains(" nft_do_chain"))))
}

fn base_chain(chain: Attributes<'_>) -> Option<BaseChain> {
    let hook = chain.nested(CHAIN_HOOK)?;
    Some(BaseChain {
        name: c_text(chain.bytes(CHAIN_NAME)?),
        hook: Hook::from_repr(hook.u32(1)? as usize)?,
        priority: hook.u32(2)?.cast_signed(),
        is_nat: c_text(chain.bytes(CHAIN_TYPE)?) == "nat",
        drops: chain.u32(CHAIN_POLICY) == Some(libc::NF_DROP as u32),
        packets: chain.nested(CHAIN_COUNTERS).and_then(|counters| counters.u64(2)),
    })
}

/// `nft` keeps a rule's comment in a list of type, length and value, under the type 0.
fn comment(mut data: &[u8]) -> Option<String> {
    loop {
        let (&[kind, length], rest) = data.split_first_chunk()?;
        let (value, rest) = rest.split_at_checked(length.into())?;
        if kind == 0 {
            return Some(c_text(value));
        }
        data = rest;
    }
}

impl Table for NftTable {
    fn name(&self) -> &str {
        &self.name
    }

    fn tool(&self) -> FirewallTool {
        let is_iptables = ["filter", "nat", "mangle", "raw", "security"].contains(&&*self.name)
            && self.base_chains.iter().all(|it| it.name == format!("{:?}", it.hook).to_uppercase());
        match (self.family.into(), is_iptables) {
            (libc::NFPROTO_IPV4, true) => FirewallTool::IptablesNft,
            (libc::NFPROTO_IPV6, true) => FirewallTool::Ip6tablesNft,
            (libc::NFPROTO_IPV4, false) => FirewallTool::NftIp,
            (libc::NFPROTO_IPV6, false) => FirewallTool::NftIp6,
            _ => FirewallTool::NftInet,
        }
    }

    fn base_chains(&self) -> &[BaseChain] {
        &self.base_chains
    }

    fn rules(&self, chain: &str) -> io::Result<Vec<Vec<u8>>> {
        nfnetlink::dump(GET_RULE, self.family, &self.naming(chain))
    }

    fn own_chains(&self) -> Vec<String> {
        self.own_chains.clone()
    }

    fn words(&self, rule: &[u8]) -> Vec<String> {
        let mut all = words::of_expressions(
            Attributes(rule).nested(RULE_EXPRESSIONS).unwrap_or(Attributes(&[])),
        );
        all.extend(
            Attributes(rule)
                .bytes(RULE_USER_DATA)
                .and_then(comment)
                .map(|it| words::of_match("comment", it.as_bytes())),
        );
        all
    }

    fn evaluate(&self, bytes: &[u8], rule: &mut Evaluation<'_>) {
        let attributes = Attributes(bytes);
        rule.handle = attributes.u64(RULE_HANDLE);
        rule.comment = attributes.bytes(RULE_USER_DATA).and_then(comment);
        expressions::run(
            attributes.nested(RULE_EXPRESSIONS).unwrap_or(Attributes(&[])),
            self,
            rule,
        );
    }
}

/// The kernel searches a set itself, so a set of any size or kind costs the same.
impl Sets for NftTable {
    fn key_length(&self, set: &str) -> Option<usize> {
        let answer = nfnetlink::get(GET_SET, self.family, &self.naming(set)).ok()?;
        Some(Attributes(&answer).u32(SET_KEY_LENGTH)? as usize)
    }

    fn find(&self, set: &str, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        match self.element(set, &attribute(ELEMENT_KEY, &attribute(1, key))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Ok(self.element(set, &attribute(ELEMENT_FLAGS, &CATCH_ALL.to_be_bytes())).ok())
            }
            found => found.map(Some),
        }
    }
}
