//! Writes a Corefile out again with its imports and without its secrets, so that two versions can be compared.

use std::net::IpAddr;

use whydns_core::wire::dns::Name;

use super::syntax::{self, Block, Files, PLUGINS, Stanza, Token, is_among};

/// The plugins whose arguments hold no credential.
const PLAIN_PLUGINS: &str = "acl any auto autopath bind bufsize cache cancel debug dns64 erratic errors file forward header \
    health hosts k8s_external kubernetes loadbalance local log loop metadata minimal multisocket prometheus ready reload \
    rewrite template timeouts view whoami";
/// The same of their options. If a brace is missing, any later line can be taken for an option.
const PLAIN_OPTIONS: &str = "allow answer authority block class consolidate denial directory disable drop endpoint_pod_names \
    except expire expr failfast_all_unhealthy_upstreams failover fallthrough filter force_tcp health_check ignore keepttl \
    labels lameduck match max_concurrent max_fails name namespace_labels namespaces next no_reverse noendpoints pods policy \
    prefer_udp prefetch prefix rcode reload serve_stale servfail success tls_servername ttl";
const HIDDEN: &str = "(hidden)";

/// A Corefile as it may be stored.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outline {
    pub lines: Vec<String>,
    /// The zones that have a `forward` of their own.
    pub forwarded_zones: Vec<Name>,
}

/// Whether a word is one of a Corefile's own, and so no name.
pub fn is_a_keyword(word: &str) -> bool {
    is_among(PLUGINS, word) || is_among(PLAIN_OPTIONS, word)
}

pub fn outline(text: &str, files: &impl Files) -> Outline {
    let tokens = syntax::with_imports(&syntax::tokens(text, "".into()), files);
    let (blocks, flaw) = syntax::blocks(&tokens);
    let mut outline = Outline::default();
    let is_a_snippet =
        |block: &&Block<'_>| block.keys.first().is_some_and(|key| key.text.starts_with('('));
    for block in blocks.iter().filter(|block| !is_a_snippet(block)) {
        let keys = Vec::from_iter(block.keys.iter().map(|key| shown_key(key, block)));
        outline.lines.push(format!("{} {{", keys.join(" ")));
        for stanza in &block.stanzas {
            outline.lines.extend(lines_of(stanza));
            outline.forwarded_zones.extend(forwarded_by(stanza, block));
        }
        outline.lines.push("}".into());
    }
    outline.lines.extend(flaw.map(|_| "(a syntax error)".into()));
    outline
}

/// After a brace too many, a line with a password is taken for the keys of a block.
fn shown_key<'a>(key: &'a Token, block: &Block<'_>) -> &'a str {
    let is_a_zone = |key: &&Token| {
        let address = key.text.rsplit("://").next().unwrap_or_default();
        address.contains(['.', ':'])
            && address.chars().all(|it| it.is_ascii_alphanumeric() || ".:-/,".contains(it))
    };
    let is_one_word = block.keys.len() == 1 && key.text.chars().all(|it| it.is_ascii_lowercase());
    if !block.stanzas.is_empty() && (is_one_word || block.keys.iter().all(is_a_zone)) {
        &key.text
    } else {
        HIDDEN
    }
}

fn lines_of(stanza: &Stanza<'_>) -> Vec<String> {
    let plugin = stanza.plugin();
    if !is_among(PLAIN_PLUGINS, plugin) {
        // A misspelt plugin is worth showing, and any other unknown word may be a secret.
        let is_known =
            PLUGINS.split_whitespace().any(|it| strsim::damerau_levenshtein(it, plugin) <= 1);
        return vec![if is_known {
            format!("    {plugin} {HIDDEN}")
        } else {
            format!("    {HIDDEN}")
        }];
    }
    let mut lines = vec![format!("    {}", in_words(stanza.head))];
    for option in &stanza.options {
        let first = option[0].text.as_str();
        let is_plain = is_among(PLAIN_OPTIONS, first) || first.parse::<IpAddr>().is_ok();
        lines.push(format!("        {}", if is_plain { in_words(option) } else { HIDDEN.into() }));
    }
    lines
}

/// A URL can have a password, and a TXT record a token.
fn in_words(line: &[Token]) -> String {
    let is_plain = |word: &str| !word.contains('@') && !word.to_uppercase().contains("TXT ");
    Vec::from_iter(
        syntax::texts(line).into_iter().map(|word| if is_plain(word) { word } else { HIDDEN }),
    )
    .join(" ")
}

fn forwarded_by(stanza: &Stanza<'_>, block: &Block<'_>) -> Vec<Name> {
    let zones = match stanza.arguments().first() {
        Some(&".") => block.keys.iter().filter_map(|key| Some(syntax::address(key)?.0)).collect(),
        Some(zone) => vec![zone.to_lowercase()],
        None => Vec::new(),
    };
    let is_a_host_zone = |zone: &&String| {
        *zone != "." && !zone.contains('/') && !zone.trim_end_matches('.').ends_with(".arpa")
    };
    zones
        .iter()
        .filter(|_| stanza.plugin() == "forward")
        .filter(is_a_host_zone)
        .filter_map(|zone| Name::parse(zone))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    struct OneImport;

    impl Files for OneImport {
        fn read(&self, _: &str) -> Vec<(String, String)> {
            vec![(
                "corp.server".into(),
                "Corp.Example:53 {\r\n forward . 10.0.0.53 # theirs\r\n}".into(),
            )]
        }
    }

    #[test]
    fn it_has_the_imports_and_no_comment() {
        let Outline { lines, forwarded_zones } = outline(
            ".:53 {\n cache 30 {\n denial 9 5\n }\n forwad . x\n forward lab.test 10.1.1.1\n forward . /etc/resolv.conf\n}\nimport *.server",
            &OneImport,
        );
        let expected = ".:53 {|    cache 30|        denial 9 5|    forwad (hidden)|    forward lab.test 10.1.1.1|    \
                        forward . /etc/resolv.conf|}|Corp.Example:53 {|    forward . 10.0.0.53|}";
        assert_eq!(lines.join("|"), expected);
        assert_eq!(
            Vec::from_iter(forwarded_zones.iter().map(Name::typed)),
            ["lab.test", "corp.example"]
        );
    }

    #[test]
    fn no_secret_is_kept_whichever_braces_are_missing_or_doubled() {
        let text = ".:53 {\n cache {\n prefetch 1\n }\n route53 example.org.:Z1 {\n aws_access_key SECRET1 SECRET.2\n }\n etcd {\n \
            credentials root SECRET3\n }\n kubernetes cluster.local {\n endpoint https://SECRET4\n }\n \
            forward . https://me:SECRET5@dns.test\n redis SECRET6\n SECRET7\n tsig {\n secret key. SECRET8\n }\n \
            template IN TXT a.b {\n answer \"a.b 60 IN TXT SECRET9\"\n }\n log # SECRET10\n}\n";
        let mut random = fastrand::Rng::with_seed(28);
        for round in 0..2000 {
            let mut damage = |it: char| match (it, random.u8(..8)) {
                ('{' | '}', 0) if round > 0 => String::new(),
                ('{' | '}', 1) if round > 0 => format!("{it}\n{it}"),
                _ => it.to_string(),
            };
            let damaged = String::from_iter(text.chars().map(&mut damage));
            let kept = outline(&damaged, &OneImport).lines.join("\n");
            assert!(!kept.to_uppercase().contains("SECRET"), "{damaged}\n{kept}");
        }
    }
}
