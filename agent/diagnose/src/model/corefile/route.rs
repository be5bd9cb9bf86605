//! Follows one query through a Corefile as CoreDNS would, to the plugin that takes it.
//!
//! The most specific block serves a name. Its plugins run in the order of CoreDNS's build, whatever their
//! order in the file: <https://github.com/coredns/coredns/blob/master/plugin.cfg>.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use ipnet::IpNet;
use regex_lite::Regex;
use serde::{Deserialize, Serialize};
use whydns_core::{
    facts::resolv_conf::ResolvConf,
    probe::hosts_entries,
    wire::{
        dns::{Qtype, Rcode},
        packet::{Endpoint, Transport},
    },
};

use super::syntax::{self, Block, Files, PLUGINS, Stanza, Token, texts};

/// The plugins that can end a query, in the order in which they run.
const ORDER: &str = "acl rewrite template hosts route53 azure clouddns k8s_external kubernetes file auto secondary etcd forward grpc erratic whoami";

/// A line of a Corefile or of a file that it imports.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct Position {
    /// It is `None` for the Corefile itself.
    pub file: Option<String>,
    pub line: usize,
}

/// What CoreDNS does with one query.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct CorefileRoute {
    /// The server block that serves the name, if any does.
    pub block: Option<Position>,
    /// The last `rewrite` that changes the name, and what it makes of it.
    pub rewrite: Option<(Position, String)>,
    /// The directive that takes the query, if any does.
    pub handler: Option<Handler>,
    /// The `cache` in that block, if it has one.
    pub cache: Option<Position>,
    /// The reply code that CoreDNS gives, if the file alone decides that.
    pub rcode: Option<String>,
    /// A line that may change all this, and that whydns cannot evaluate.
    pub doubt: Option<Position>,
    /// A directive of no known plugin, and the plugin whose name it is a slip for.
    pub misspelt: Option<Misspelt>,
    /// The zones of every `kubernetes` directive, apart from the reverse ones.
    pub cluster_domains: Vec<(Position, String)>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Handler {
    pub position: Position,
    pub keyword: String,
    /// For `forward`, the servers that whydns can ask too. Those over TLS are left out.
    pub upstreams: Vec<Endpoint>,
    /// The transport that it uses for them, if that is not the client's.
    pub transport: Option<Transport>,
    /// Whether it tries them in order. Otherwise each gets a share of the queries.
    pub is_sequential: bool,
    /// Whether those come from a resolv.conf, and so from the node's.
    pub uses_resolv_conf: bool,
    /// Whether it is a `kubernetes` whose `namespaces` lacks that of the name.
    pub hides_the_namespace: bool,
    /// Whether it is a `kubernetes` that has no records for pods' addresses, and the name is one of those.
    pub hides_pods: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Misspelt {
    pub position: Position,
    pub keyword: String,
}

/// A query as a Corefile can tell it from others.
pub struct RoutedQuery {
    /// It is in lower case, and has its final dot.
    pub name: String,
    pub qtype: Qtype,
    pub port: u16,
    pub client: Option<IpAddr>,
}

impl Position {
    pub(super) fn of(token: &Token) -> Self {
        Self { file: (!token.file.is_empty()).then(|| token.file.to_string()), line: token.line }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {} of {}", self.line, self.file.as_deref().unwrap_or("the Corefile"))
    }
}

/// What one directive does with a query.
enum Action {
    Passes,
    /// It ends the query, with this reply code if that is known.
    Takes(Option<Rcode>),
    Unknown,
}

pub fn route(text: &str, query: RoutedQuery, files: &impl Files) -> CorefileRoute {
    let tokens = syntax::with_imports(&syntax::tokens(text, "".into()), files);
    let (blocks, _) = syntax::blocks(&tokens);
    let mut route = overview(&blocks);
    let served = blocks.iter().flat_map(|block| block.keys.iter().map(move |key| (block, key)));
    let fitting = served.filter_map(|(block, key)| {
        let (zone, port) = syntax::address(key)?;
        (port == query.port).then_some((depth_in(&zone, &query.name)?, zone, block, key))
    });
    let Some((_, zone, block, key)) = fitting.max_by_key(|(depth, ..)| *depth) else {
        return CorefileRoute { rcode: Some(Rcode::REFUSED.mnemonic().into()), ..route };
    };
    route.block = Some(Position::of(block.keys[0]));
    route.cache =
        block.stanzas.iter().find(|it| it.plugin() == "cache").map(|it| Position::of(&it.head[0]));
    let is_opaque = |stanza: &&Stanza<'_>| {
        !syntax::is_a_plugin(stanza.plugin())
            || matches!(stanza.plugin(), "view" | "import")
            || stanza.head.iter().any(|word| word.text.contains("{$"))
    };
    route.doubt = block.stanzas.iter().find(is_opaque).map(|stanza| Position::of(&stanza.head[0]));
    // CoreDNS 1.8 never matches a zone that is written with capitals.
    if key.text.contains(char::is_uppercase) {
        route.doubt = Some(Position::of(key));
    }
    follow(block, &zone, query, files, &mut route);
    route
}

/// Every server that the Corefile forwards to over plain DNS.
pub fn upstreams(text: &str, files: &impl Files) -> Vec<Endpoint> {
    let tokens = syntax::with_imports(&syntax::tokens(text, "".into()), files);
    let (blocks, _) = syntax::blocks(&tokens);
    blocks
        .iter()
        .flat_map(|block| &block.stanzas)
        .flat_map(|stanza| upstreams_of(stanza, files))
        .collect()
}

/// The part of a route that holds for every query.
fn overview(blocks: &[Block<'_>]) -> CorefileRoute {
    let mut route = CorefileRoute::default();
    for stanza in blocks.iter().flat_map(|block| &block.stanzas) {
        let position = Position::of(&stanza.head[0]);
        match stanza.plugin() {
            "kubernetes" => {
                let zones = stanza
                    .arguments()
                    .into_iter()
                    .map(|zone| zone.trim_end_matches('.').to_lowercase());
                route.cluster_domains.extend(
                    zones
                        .filter(|zone| !syntax::is_a_reverse_zone(zone))
                        .map(|zone| (position.clone(), zone)),
                );
            }
            word if !syntax::is_a_plugin(word) => {
                let meant = syntax::meant_among(PLUGINS, word);
                route.misspelt = route
                    .misspelt
                    .or(meant.map(|keyword| Misspelt { position, keyword: keyword.into() }));
            }
            _ => {}
        }
    }
    route
}

fn follow(
    block: &Block<'_>,
    zone: &str,
    mut query: RoutedQuery,
    files: &impl Files,
    route: &mut CorefileRoute,
) {
    let mut is_allowed = false;
    let mut has_stopped_rewriting = false;
    for stanza in ORDER
        .split(' ')
        .flat_map(|plugin| block.stanzas.iter().filter(move |it| it.plugin() == plugin))
    {
        let position = Position::of(&stanza.head[0]);
        let action = match stanza.plugin() {
            "acl" if is_allowed => Action::Passes,
            "acl" => acl(stanza, zone, &query, &mut is_allowed),
            "rewrite" if has_stopped_rewriting => Action::Passes,
            "rewrite" => match rewritten(stanza, &query.name) {
                Some(None) => Action::Passes,
                Some(Some(name)) => {
                    has_stopped_rewriting = stanza.arguments().first() != Some(&"continue");
                    route.rewrite = Some((position.clone(), name.clone()));
                    query.name = name;
                    Action::Passes
                }
                None => Action::Unknown,
            },
            "template" => template(stanza, zone, &query),
            "hosts" => hosts(stanza, zone, &query, files),
            _ => by_zone(stanza, zone, &query),
        };
        match action {
            Action::Passes => {}
            Action::Unknown => _ = route.doubt.get_or_insert(position),
            Action::Takes(rcode) => {
                route.rcode = rcode.map(|rcode| rcode.mnemonic().into());
                route.handler = Some(Handler {
                    position,
                    keyword: stanza.plugin().into(),
                    upstreams: upstreams_of(stanza, files),
                    transport: [("force_tcp", Transport::Tcp), ("prefer_udp", Transport::Udp)]
                        .into_iter()
                        .find(|(option, _)| !stanza.option(option).is_empty())
                        .map(|(_, transport)| transport),
                    is_sequential: stanza.option("policy").concat() == ["sequential"],
                    uses_resolv_conf: stanza
                        .arguments()
                        .iter()
                        .skip(1)
                        .any(|word| word.starts_with('/')),
                    hides_the_namespace: hides_the_namespace(stanza, &query.name),
                    hides_pods: stanza.plugin() == "kubernetes"
                        && query.name.split('.').nth(2) == Some("pod")
                        && matches!(stanza.option("pods").concat()[..], [] | ["disabled"]),
                });
                return;
            }
        }
    }
    route.rcode = Some(Rcode::SERVFAIL.mnemonic().into());
}

/// How many labels `zone` has, if `name` is in it. A range of addresses stands for its reverse zone.
fn depth_in(zone: &str, name: &str) -> Option<usize> {
    if let Ok(range) = zone.parse::<IpNet>() {
        let reversed: Ipv4Addr = name.strip_suffix(".in-addr.arpa.")?.parse().ok()?;
        let ip = Ipv4Addr::from_bits(reversed.to_bits().swap_bytes());
        return range
            .contains(&IpAddr::from(ip))
            .then_some(2 + usize::from(range.prefix_len().div_ceil(8)));
    }
    let zone = zone.trim_matches('.').to_lowercase();
    if zone.is_empty() {
        return Some(0);
    }
    format!(".{name}").ends_with(&format!(".{zone}.")).then(|| zone.split('.').count())
}

/// Whether `name` is in one of `zones`, or if there are none in the block's own.
fn is_in(zones: &[&str], own: &str, name: &str) -> bool {
    let zones = if zones.is_empty() { &[own] } else { zones };
    zones.iter().any(|zone| depth_in(zone, name).is_some())
}

fn falls_through(stanza: &Stanza<'_>, name: &str) -> bool {
    stanza.option("fallthrough").iter().any(|zones| is_in(zones, ".", name))
}

fn has_type(types: &[&str], qtype: Qtype) -> bool {
    types.iter().any(|it| {
        ["*", "ANY", &qtype.mnemonic()].iter().any(|wanted| wanted.eq_ignore_ascii_case(it))
    })
}

fn acl(stanza: &Stanza<'_>, zone: &str, query: &RoutedQuery, is_allowed: &mut bool) -> Action {
    if !is_in(&stanza.arguments(), zone, &query.name) {
        return Action::Passes;
    }
    for words in stanza.options.iter().map(|words| texts(words)) {
        let section = |name: &str| -> Vec<_> {
            let after = words.iter().copied().skip_while(|word| *word != name).skip(1);
            after.take_while(|word| !matches!(*word, "type" | "net")).collect()
        };
        let (types, nets) = (section("type"), section("net"));
        if !types.is_empty() && !has_type(&types, query.qtype) {
            continue;
        }
        if !nets.is_empty() && !nets.contains(&"*") {
            let Some(client) = query.client else { return Action::Unknown };
            if !nets.iter().any(|net| {
                net.parse() == Ok(client)
                    || net.parse::<IpNet>().is_ok_and(|net| net.contains(&client))
            }) {
                continue;
            }
        }
        match words[0] {
            "block" => return Action::Takes(Some(Rcode::REFUSED)),
            "filter" => return Action::Takes(Some(Rcode::NOERROR)),
            "drop" => return Action::Takes(None),
            _ => *is_allowed = true,
        }
        break;
    }
    Action::Passes
}

/// The name that a `rewrite` makes of `name`, if it applies. The outer `None` is for a rule that whydns
/// cannot evaluate.
fn rewritten(stanza: &Stanza<'_>, name: &str) -> Option<Option<String>> {
    let mut words = stanza.arguments();
    words.extend(stanza.options.iter().flat_map(|words| texts(words)));
    let start = usize::from(matches!(words.first(), Some(&("stop" | "continue"))));
    let whole = |name: &str| format!("{}.", name.trim_end_matches('.').to_lowercase());
    let new = match words[start..] {
        ["edns0" | "ttl", ..] => None,
        ["name", "prefix", from, to, ..] => {
            name.strip_prefix(from).map(|rest| format!("{to}{rest}"))
        }
        ["name", "suffix", from, to, ..] => {
            name.strip_suffix(&whole(from)).map(|rest| format!("{rest}{to}"))
        }
        ["name", "substring", from, to, ..] => name.contains(from).then(|| name.replace(from, to)),
        ["name", "regex", pattern, to, ..] => {
            Regex::new(pattern).ok()?.captures(name).map(|groups| {
                let numbered = groups.iter().enumerate();
                numbered.fold(to.to_owned(), |text, (at, group)| {
                    text.replace(&format!("{{{at}}}"), group.map_or("", |it| it.as_str()))
                })
            })
        }
        ["name", "exact", from, to, ..] | ["name", from, to, ..] => {
            (whole(from) == name).then(|| to.into())
        }
        _ => return None,
    };
    Some(new.map(|name| whole(&name)))
}

fn template(stanza: &Stanza<'_>, zone: &str, query: &RoutedQuery) -> Action {
    let [class, qtype, ref zones @ ..] = stanza.arguments()[..] else { return Action::Unknown };
    if !matches!(class, "IN" | "ANY")
        || !has_type(&[qtype], query.qtype)
        || !is_in(zones, zone, &query.name)
    {
        return Action::Passes;
    }
    let patterns: Result<Vec<_>, _> =
        stanza.option("match").concat().into_iter().map(Regex::new).collect();
    let Ok(patterns) = patterns else { return Action::Unknown };
    if patterns.is_empty() || patterns.iter().any(|pattern| pattern.is_match(&query.name)) {
        let given = stanza.option("rcode").concat().pop().unwrap_or("NOERROR");
        Action::Takes((0..16).map(Rcode).find(|rcode| rcode.known() == Some(given)))
    } else if falls_through(stanza, &query.name) {
        Action::Passes
    } else {
        Action::Takes(Some(Rcode::SERVFAIL))
    }
}

fn hosts(stanza: &Stanza<'_>, zone: &str, query: &RoutedQuery, files: &impl Files) -> Action {
    let arguments = stanza.arguments();
    if query.qtype == Qtype::PTR
        || !is_in(arguments.get(1..).unwrap_or_default(), zone, &query.name)
    {
        return Action::Passes;
    }
    let inline = stanza.options.iter().map(|words| texts(words).join(" "));
    let stored =
        files.read(arguments.first().unwrap_or(&"/etc/hosts")).into_iter().map(|(_, text)| text);
    let has_it = inline.chain(stored).any(|text| {
        [query.name.trim_end_matches('.'), &query.name]
            .iter()
            .any(|name| !hosts_entries(&text, name).is_empty())
    });
    match (has_it, falls_through(stanza, &query.name)) {
        (true, _) => Action::Takes(Some(Rcode::NOERROR)),
        (false, true) => Action::Passes,
        (false, false) => Action::Takes(Some(Rcode::SERVFAIL)),
    }
}

/// The plugins whose answer comes from elsewhere, and that take every name in their zones.
fn by_zone(stanza: &Stanza<'_>, zone: &str, query: &RoutedQuery) -> Action {
    let arguments = stanza.arguments();
    let zones = match stanza.plugin() {
        "forward" | "grpc" => arguments.get(..1),
        "file" => arguments.get(1..),
        "erratic" | "whoami" => Some(&["."][..]),
        "route53" | "azure" | "clouddns" => None,
        _ => Some(&arguments[..]),
    };
    let Some(zones) = zones else { return Action::Unknown };
    let is_excepted =
        stanza.option("except").concat().iter().any(|zone| depth_in(zone, &query.name).is_some());
    // The usual `kubernetes` has the reverse zones too, and passes on every address that is not the cluster's.
    let is_likely_not_its_own =
        query.name.ends_with(".arpa.") && falls_through(stanza, &query.name);
    if is_in(zones, zone, &query.name) && !is_excepted && !is_likely_not_its_own {
        Action::Takes(None)
    } else {
        Action::Passes
    }
}

fn hides_the_namespace(stanza: &Stanza<'_>, name: &str) -> bool {
    let exposed = stanza.option("namespaces").concat();
    let namespace = name.rsplit_once(".svc.").and_then(|(front, _)| front.rsplit('.').next());
    !exposed.is_empty() && namespace.is_some_and(|namespace| !exposed.contains(&namespace))
}

fn upstreams_of(stanza: &Stanza<'_>, files: &impl Files) -> Vec<Endpoint> {
    let mut upstreams = Vec::new();
    if stanza.plugin() != "forward" {
        return upstreams;
    }
    for word in stanza.arguments().into_iter().skip(1).map(|word| word.trim_start_matches("dns://"))
    {
        if let Ok(ip) = word.parse() {
            upstreams.push(Endpoint { ip, port: 53 });
        } else if let Ok(address) = word.parse::<SocketAddr>() {
            upstreams.push(Endpoint { ip: address.ip(), port: address.port() });
        } else if !word.contains("://") {
            let named = files
                .read(word)
                .into_iter()
                .flat_map(|(_, text)| ResolvConf::read(&text).nameservers);
            upstreams.extend(named.map(|ip| Endpoint { ip, port: 53 }));
        }
    }
    upstreams
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Mounted;

    impl Files for Mounted {
        fn read(&self, pattern: &str) -> Vec<(String, String)> {
            let text = match pattern {
                "/etc/resolv.conf" => "nameserver 10.0.0.2\n",
                "custom/*.server" => "\nimported.test {\n forward . 10.0.0.9:5300\n}\n",
                _ => return Vec::new(),
            };
            vec![(pattern.replace('*', "a"), text.into())]
        }
    }

    const FILE: &str = ".:53 {\n forward . /etc/resolv.conf {\n except own.test\n }\n kubernetes cluster.local\n \
        template IN AAAA example.com {\n rcode NXDOMAIN\n }\n acl secret.test {\n allow net 10.0.1.7\n block\n }\n \
        rewrite name suffix .old.test .cluster.local\n}\ncorp.test {\n foward . 10.0.0.3\n}\nimport custom/*.server\n";

    fn route_of(name: &str, qtype: Qtype, client: &str) -> CorefileRoute {
        route(
            FILE,
            RoutedQuery { name: name.into(), qtype, port: 53, client: client.parse().ok() },
            &Mounted,
        )
    }

    #[test]
    fn plugins_take_a_query_in_the_order_of_the_build_and_not_of_the_file() {
        for (name, qtype, client, taken_by, rcode) in [
            ("db.shop.svc.cluster.local.", Qtype::A, "", Some("kubernetes"), None),
            ("db.shop.svc.old.test.", Qtype::A, "", Some("kubernetes"), None),
            ("www.example.com.", Qtype::A, "", Some("forward"), None),
            ("www.example.com.", Qtype::AAAA, "", Some("template"), Some("NXDOMAIN")),
            ("a.secret.test.", Qtype::A, "10.0.1.8", Some("acl"), Some("REFUSED")),
            ("a.secret.test.", Qtype::A, "10.0.1.7", Some("forward"), None),
            ("a.own.test.", Qtype::A, "", None, Some("SERVFAIL")),
        ] {
            let route = route_of(name, qtype, client);
            assert_eq!(
                (route.handler.as_ref().map(|it| &*it.keyword), route.rcode.as_deref()),
                (taken_by, rcode),
                "{name}"
            );
            assert_eq!(route.doubt, None, "{name}");
        }
    }

    #[test]
    fn an_imported_block_has_its_own_file_and_line() {
        let handler = route_of("a.imported.test.", Qtype::A, "").handler.unwrap();
        assert_eq!(handler.position.to_string(), "line 3 of custom/a.server");
        assert_eq!(handler.upstreams, [Endpoint { ip: [10, 0, 0, 9].into(), port: 5300 }]);
    }

    #[test]
    fn what_cannot_be_evaluated_leaves_a_doubt() {
        assert_eq!(route_of("a.secret.test.", Qtype::A, "").doubt.unwrap().line, 9);
        let route = route_of("a.corp.test.", Qtype::A, "");
        assert_eq!((route.doubt.unwrap().line, &*route.misspelt.unwrap().keyword), (16, "forward"));
    }
}
