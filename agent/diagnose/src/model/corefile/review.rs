//! Finds what is wrong or missing in a Corefile with its imports. The result has only CoreDNS's own words.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use whydns_core::wire::dns::Qtype;
use wildmatch::WildMatch;

use super::{
    route::{CorefileRoute, Position, RoutedQuery, route},
    syntax::{self, Block, Files, PLUGINS, Stanza, SyntaxError, Token, is_among, meant_among},
};
use crate::model::TextSource;

/// The plugins that a block may have only once.
const ONLY_ONCE: &str =
    "cache dnssec errors grpc hosts kubernetes loop nsid pprof prometheus ready tsig view";
/// The plugins that CoreDNS's own build has lost.
const REMOVED: [&str; 2] = ["proxy", "federation"];
/// The options of the plugins that most Corefiles have, and the options that those have lost.
const OPTIONS: [(&str, &str, &str); 4] = [
    ("cache", "denial disable keepttl prefetch serve_stale servfail success", ""),
    (
        "forward",
        "except expire failfast_all_unhealthy_upstreams failover force_tcp health_check max_concurrent max_fails next policy prefer_udp tls tls_servername",
        "",
    ),
    ("health", "lameduck", ""),
    (
        "kubernetes",
        "endpoint endpoint_pod_names fallthrough ignore kubeconfig labels multicluster namespace_labels namespaces noendpoints pods startup_timeout tls ttl",
        "resyncperiod upstream",
    ),
];

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Review {
    pub remarks: Vec<Remark>,
    /// Each of CoreDNS's own plugins that it has, where that first stands.
    pub plugins: Vec<(Position, Plugin)>,
    /// The cluster's domain, unless it has no `kubernetes`.
    pub domain: Option<String>,
    /// Whether `kubernetes` uses the pod's own ServiceAccount.
    pub uses_own_account: bool,
    /// What becomes of a name outside the cluster, and the port on which that is asked.
    pub outside: Option<(CorefileRoute, u16)>,
    /// When its ConfigMap was last written to.
    pub changed_at: Option<Timestamp>,
    /// Where it begins in the files that were given, and where each import does.
    pub sources: Vec<(Option<String>, TextSource)>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Plugin {
    pub keyword: String,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Remark {
    pub position: Position,
    pub flaw: Flaw,
    /// The plugin or the option that it is about.
    pub keyword: String,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Flaw {
    UnclosedBlock,
    StrayBrace,
    Misspelt,
    /// Another build may have the plugin, or a newer version the option.
    Unknown,
    RemovedPlugin,
    RemovedOption,
    /// A plugin stands among the options of another.
    Misplaced,
    Repeated,
    BadArguments,
    /// An upstream is given by its name.
    NamedUpstream,
    DuplicateZone,
    /// A block that should have it lacks it.
    Lacks,
    /// It takes the cluster's names before `kubernetes` can.
    Shadows,
    /// The file is in `coredns-custom`, and nothing reads it.
    NotImported,
}

/// The files of `coredns-custom`. Wherever they are mounted, a pattern's last part has to fit their names.
struct Imports<'a> {
    files: &'a BTreeMap<String, String>,
    read: RefCell<BTreeSet<String>>,
}

impl Files for Imports<'_> {
    fn read(&self, pattern: &str) -> Vec<(String, String)> {
        let pattern = WildMatch::new(pattern.rsplit('/').next().unwrap_or_default());
        let fitting = Vec::from_iter(self.files.iter().filter(|(name, _)| pattern.matches(name)));
        self.read.borrow_mut().extend(fitting.iter().map(|(name, _)| (*name).clone()));
        fitting.into_iter().map(|(name, text)| (name.clone(), text.clone())).collect()
    }
}

pub fn review(text: &str, custom: &BTreeMap<String, String>) -> Review {
    let imports = Imports { files: custom, read: RefCell::default() };
    let own = syntax::tokens(text, "".into());
    let tokens = syntax::with_imports(&own, &imports);
    let (mut blocks, flaw) = syntax::blocks(&tokens);
    let mut review = Review::default();
    if let Some(error) = flaw {
        let (flaw, line) = match error {
            SyntaxError::UnclosedBlock(line) => (Flaw::UnclosedBlock, line),
            SyntaxError::StrayBrace(line) => (Flaw::StrayBrace, line),
        };
        let last_block = blocks.last().and_then(|block| block.keys.first());
        let file = last_block.and_then(|key| Position::of(key).file);
        review.remarks.push(Remark {
            position: Position { file, line },
            flaw,
            keyword: String::new(),
        });
        return review;
    }
    blocks.retain(|block| block.keys.first().is_some_and(|key| !key.text.starts_with('(')));
    review.check_zones(&blocks);
    blocks.iter().for_each(|block| review.check_block(block));
    let of_the_cluster =
        blocks.iter().find_map(|block| Some((block, plugin_in(block, "kubernetes")?)));
    if let Some((block, kubernetes)) = of_the_cluster {
        review.check_cluster(block, kubernetes, &blocks, |name, port| {
            route(
                text,
                RoutedQuery { name: name.into(), qtype: Qtype::A, port, client: None },
                &imports,
            )
        });
    }
    for name in custom.keys() {
        if !imports.read.borrow().contains(name)
            && !tokens.iter().any(|token| token.text.ends_with(name))
        {
            let position = Position { file: Some(name.clone()), line: 1 };
            review.remarks.push(Remark {
                position,
                flaw: Flaw::NotImported,
                keyword: String::new(),
            });
        }
    }
    review
}

fn plugin_in<'b, 'a>(block: &'b Block<'a>, plugin: &str) -> Option<&'b Stanza<'a>> {
    block.stanzas.iter().find(|it| it.plugin() == plugin)
}

/// Whether something else has yet to fill the word in.
fn is_a_placeholder(word: &str) -> bool {
    word.contains(['$', '%']) || word.contains("__") || word.contains("{{")
}

/// Go's durations have a unit, unless they are zero.
fn is_a_duration(word: &str) -> bool {
    word == "0" || word.parse::<jiff::SignedDuration>().is_ok() || word.starts_with('.')
}

impl Review {
    pub fn has(&self, plugin: &str) -> bool {
        self.plugins.iter().any(|(_, it)| it.keyword == plugin)
    }

    fn remark(&mut self, token: &Token, flaw: Flaw, keyword: &str) {
        self.remarks.push(Remark { position: Position::of(token), flaw, keyword: keyword.into() });
    }

    fn check_zones(&mut self, blocks: &[Block<'_>]) {
        let mut served = BTreeSet::new();
        // Blocks that listen on different addresses, or for different clients, may share a zone.
        let is_for_all =
            |block: &&Block<'_>| ["bind", "view"].iter().all(|it| plugin_in(block, it).is_none());
        for key in blocks.iter().filter(is_for_all).flat_map(|block| &block.keys) {
            if let Some((zone, port)) = syntax::address(key).filter(|(zone, _)| zone.contains('.'))
                && !served.insert((zone.trim_end_matches('.').to_owned(), port))
            {
                self.remark(key, Flaw::DuplicateZone, "");
            }
        }
    }

    fn check_block(&mut self, block: &Block<'_>) {
        let mut seen = BTreeSet::new();
        for stanza in &block.stanzas {
            let (token, plugin) = (&stanza.head[0], stanza.plugin());
            if syntax::is_a_plugin(plugin) {
                if !self.has(plugin) {
                    self.plugins.push((Position::of(token), Plugin { keyword: plugin.into() }));
                }
                if !seen.insert(plugin) && is_among(ONLY_ONCE, plugin) {
                    self.remark(token, Flaw::Repeated, plugin);
                }
                self.check_arguments(stanza);
                self.check_options(stanza);
            } else if REMOVED.contains(&plugin) {
                self.remark(token, Flaw::RemovedPlugin, plugin);
            } else if let Some(meant) = meant_among(PLUGINS, plugin) {
                self.remark(token, Flaw::Misspelt, meant);
            } else if !is_a_placeholder(plugin) {
                self.remark(token, Flaw::Unknown, "");
            }
        }
    }

    fn check_arguments(&mut self, stanza: &Stanza<'_>) {
        let (token, plugin, arguments) = (&stanza.head[0], stanza.plugin(), stanza.arguments());
        if arguments.iter().any(|word| is_a_placeholder(word)) {
            return;
        }
        let upstreams = arguments.iter().skip(1).filter(|_| plugin == "forward");
        let addresses = upstreams.map(|word| word.rsplit("://").next().unwrap_or_default());
        let mut odd = addresses.filter(|it| {
            it.parse::<IpAddr>().is_err() && it.parse::<SocketAddr>().is_err() && !it.contains('/')
        });
        let is_a_botched_address =
            |word: &str| word.chars().all(|it| it.is_ascii_digit() || ".,".contains(it));
        let is_bad = match (plugin, &arguments[..]) {
            ("forward", [] | [_]) => true,
            ("forward", _) => odd.clone().any(|word| word != "." && is_a_botched_address(word)),
            ("reload", [interval, ..]) => !is_a_duration(interval),
            ("cache", [ttl, ..]) => ttl.parse::<i64>().is_ok_and(|ttl| ttl <= 0),
            _ => false,
        };
        if is_bad {
            self.remark(token, Flaw::BadArguments, plugin);
        } else if odd.next().is_some() {
            self.remark(token, Flaw::NamedUpstream, plugin);
        }
    }

    fn check_options(&mut self, stanza: &Stanza<'_>) {
        let Some((_, known, removed)) =
            OPTIONS.iter().find(|(plugin, ..)| *plugin == stanza.plugin())
        else {
            return;
        };
        for words in &stanza.options {
            let (token, option) = (&words[0], words[0].text.as_str());
            if words.iter().any(|word| is_a_placeholder(&word.text)) {
                continue;
            }
            let is_bad = match (option, &syntax::texts(&words[1..])[..]) {
                ("lameduck" | "expire" | "health_check", values) => {
                    values.first().is_none_or(|it| !is_a_duration(it))
                }
                ("ttl" | "max_concurrent" | "max_fails", values) => {
                    values.first().is_none_or(|it| it.parse::<u32>().is_err())
                }
                ("pods", values) => !matches!(values, ["disabled" | "insecure" | "verified"]),
                _ => false,
            };
            if is_among(known, option) {
                if is_bad {
                    self.remark(token, Flaw::BadArguments, option);
                }
            } else if is_among(removed, option) {
                self.remark(token, Flaw::RemovedOption, option);
            } else if syntax::is_a_plugin(option) {
                // Every later line of the block is misplaced for the same reason.
                return self.remark(token, Flaw::Misplaced, stanza.plugin());
            } else if let Some(meant) = meant_among(known, option) {
                self.remark(token, Flaw::Misspelt, meant);
            } else {
                self.remark(token, Flaw::Unknown, "");
            }
        }
    }

    /// `block` is the one that has `kubernetes`. `route` follows a name that is asked for on a port.
    fn check_cluster(
        &mut self,
        block: &Block<'_>,
        kubernetes: &Stanza<'_>,
        all: &[Block<'_>],
        route: impl Fn(&str, u16) -> CorefileRoute,
    ) {
        let key = block.keys[0];
        let Some((own_zone, port)) = syntax::address(key) else { return };
        let zones = kubernetes
            .arguments()
            .into_iter()
            .chain([&*own_zone])
            .map(|zone| zone.trim_end_matches('.'));
        let domain =
            zones.into_iter().find(|zone| !zone.is_empty() && !syntax::is_a_reverse_zone(zone));
        self.domain = domain.filter(|it| !is_a_placeholder(it)).map(str::to_lowercase);
        self.uses_own_account =
            ["kubeconfig", "endpoint"].iter().all(|it| kubernetes.option(it).is_empty());

        let mut stanzas = all.iter().flat_map(|block| &block.stanzas);
        if !stanzas.any(|it| it.plugin() == "health" && !it.option("lameduck").is_empty()) {
            self.remark(key, Flaw::Lacks, "lameduck");
        }
        if !self.has("ready") {
            self.remark(key, Flaw::Lacks, "ready");
        }
        // These two act only on their own block's queries, so a stub zone's do not count.
        let outside = route("whydns-no-such-name.example.", port);
        let is_for_outside = |key: &&Token| Some(Position::of(key)) == outside.block;
        let forwarding = all.iter().find(|it| it.keys.iter().any(is_for_outside)).unwrap_or(block);
        for plugin in ["cache", "loop"] {
            if plugin_in(forwarding, plugin).is_none() {
                self.remark(forwarding.keys[0], Flaw::Lacks, plugin);
            }
        }
        if let Some(domain) = &self.domain {
            let CorefileRoute { handler, block, doubt, rewrite, .. } =
                route(&format!("kubernetes.default.svc.{domain}."), port);
            let keyword = handler.as_ref().map(|it| it.keyword.clone()).unwrap_or_default();
            let position = handler.map(|it| it.position).or(block).unwrap_or(Position::of(key));
            if keyword != "kubernetes" && doubt.is_none() && rewrite.is_none() {
                self.remarks.push(Remark { position, flaw: Flaw::Shadows, keyword });
            }
        }
        self.outside = Some((outside, port));
    }
}
