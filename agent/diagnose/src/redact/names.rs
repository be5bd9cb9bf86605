//! Gives each label of a name a pseudonym, and the same one wherever it stands.

use std::net::{IpAddr, SocketAddr};

use foldhash::{HashMap, HashSet};
use ipnet::IpNet;
use jiff::Timestamp;
use whydns_core::observe::rules::lookup_failed::NODE_WORKLOAD;

use super::addresses;
use crate::model::corefile::is_a_keyword;

/// The labels that are the same in every cluster, and that the diagnosis looks for.
const KEPT: &str = "svc cluster local in-addr ip6 arpa kube-system kube-dns k8s-app dns dns-tcp dns-udp \
    kubernetes default whydns-no-such-name app node-local-dns nodelocaldns kube-proxy cilium calico-node aws-node flannel \
    kube-router weave-net antrea";

/// The words of a Corefile's arguments that are no names.
const KEPT_IN_A_COREFILE: &str = "any in a aaaa nxdomain noerror servfail refused tls";

/// The words of a change's lines that are no names, besides those of a Corefile.
const KEPT_IN_A_CHANGE: &str = "hidden etc resolv conf nameserver search options via dev table blackhole unreachable prohibit \
    inet ip iptables-nft iptables-legacy ip6tables-nft ip6tables-legacy nat mangle raw INPUT OUTPUT FORWARD PREROUTING \
    POSTROUTING udp tcp protocol saddr daddr sport dport iif oif not accept reject return jump goto net ipv4 ipv6 all \
    ip_forward forwarding rp_filter netfilter nf_conntrack_max podSelector policyTypes matchLabels egress ingress Egress \
    Ingress ports port to from UDP TCP";

/// The texts that are kept whole.
const KEPT_WHOLE: [&str; 5] = [
    "/etc/resolv.conf",
    "topology.kubernetes.io/zone",
    "kubernetes.io/metadata.name",
    "(others)",
    NODE_WORKLOAD,
];

/// The words with a digit or a sign in them that whydns's own sentences have.
const KEPT_IN_A_SENTENCE: &str = "resolv.conf IPv4 IPv6 k8s EC2 port-forward";

pub struct Pseudonyms {
    random: fastrand::Rng,
    labels: HashMap<String, String>,
    used: HashSet<String>,
    flips: HashMap<IpNet, bool>,
}

fn is_among(list: &str, word: &str) -> bool {
    list.split(' ').any(|it| it == word)
}

/// Lets `replace` change each run of the characters that are `wanted`.
fn replace_runs(
    text: &str,
    wanted: fn(char) -> bool,
    mut replace: impl FnMut(&str) -> String,
) -> String {
    let characters = Vec::from_iter(text.chars());
    let runs = characters.chunk_by(|a, b| wanted(*a) == wanted(*b));
    runs.map(
        |run| {
            if wanted(run[0]) { replace(&String::from_iter(run)) } else { String::from_iter(run) }
        },
    )
    .collect()
}

fn is_in_a_label(character: char) -> bool {
    character.is_alphanumeric() || matches!(character, '-' | '_')
}

fn is_in_a_word(character: char) -> bool {
    is_in_a_label(character) || matches!(character, '.' | ':' | '/' | '[' | ']' | '@')
}

impl Pseudonyms {
    pub fn new(seed: u64) -> Self {
        Self {
            random: fastrand::Rng::with_seed(seed),
            labels: HashMap::default(),
            used: HashSet::default(),
            flips: HashMap::default(),
        }
    }

    fn permute(&mut self, ip: IpAddr) -> IpAddr {
        addresses::permute(ip, |prefix| {
            *self.flips.entry(prefix).or_insert_with(|| self.random.bool())
        })
    }

    /// What stands for an address, a range or an address with a port, if `word` is one of those.
    fn address(&mut self, word: &str) -> Option<String> {
        if let Ok(ip) = word.parse() {
            return Some(self.permute(ip).to_string());
        }
        if let Ok(range) = word.parse::<IpNet>() {
            return Some(
                IpNet::new_assert(self.permute(range.addr()), range.prefix_len())
                    .trunc()
                    .to_string(),
            );
        }
        let socket = word.parse::<SocketAddr>().ok()?;
        Some(SocketAddr::new(self.permute(socket.ip()), socket.port()).to_string())
    }

    pub fn addresses_in(&mut self, text: &str) -> String {
        replace_runs(text, is_in_a_word, |word| self.address(word).unwrap_or_else(|| word.into()))
    }

    /// Replaces a name, which is in the field `field`.
    pub fn in_name(&mut self, text: &str, field: &str) -> String {
        if KEPT_WHOLE.contains(&text) || text.parse::<Timestamp>().is_ok() {
            return text.into();
        }
        replace_runs(text, is_in_a_word, |word| {
            let (scheme, rest) = word.split_at(word.find("://").map_or(0, |at| at + 3));
            // An ExternalName can be an address with a final dot.
            let replaced = self.address(rest.trim_end_matches('.')).unwrap_or_else(|| {
                replace_runs(rest, is_in_a_label, |label| self.label(label, field))
            });
            format!("{scheme}{replaced}")
        })
    }

    fn label(&mut self, label: &str, field: &str) -> String {
        let is_syntax = || {
            is_among(KEPT_IN_A_CHANGE, label) || is_a_keyword(label) || label.parse::<u16>().is_ok()
        };
        if is_among(KEPT, label)
            || (matches!(field, "before" | "after") && is_syntax())
            || (field == "arguments"
                && (is_among(KEPT_IN_A_COREFILE, label) || label.parse::<u16>().is_ok()))
        {
            return label.into();
        }
        if let Some(known) = self.labels.get(label) {
            return known.clone();
        }
        // DNS ignores letter case and a selector does not, so the pseudonyms differ only in case.
        if label.contains(|it: char| it.is_ascii_uppercase()) {
            let pseudonym = self.label(&label.to_ascii_lowercase(), field).to_ascii_uppercase();
            self.labels.insert(label.into(), pseudonym.clone());
            return pseudonym;
        }
        let prefix = match field {
            "namespace" | "namespaces" => "ns",
            "node" | "nodes" | "nodeName" => "node",
            "group" | "pod" => field,
            "workload" => "app",
            _ => "name",
        };
        let pseudonym = loop {
            let pseudonym =
                format!("{prefix}-{:05x}", self.random.u32(..1 << 20) + self.used.len() as u32);
            if self.used.insert(pseudonym.clone()) {
                break pseudonym;
            }
        };
        self.labels.insert(label.into(), pseudonym.clone());
        pseudonym
    }

    /// Keeps plain words and numbers that are no known name, and replaces all else.
    pub fn in_sentence(&mut self, text: &str) -> String {
        replace_runs(text, is_in_a_word, |run| {
            let word = run.trim_end_matches(['.', ':']);
            let is_plain = word.chars().all(char::is_alphabetic)
                || word.parse::<u16>().is_ok()
                || word.starts_with("--");
            if (is_plain && !self.labels.contains_key(word)) || is_among(KEPT_IN_A_SENTENCE, word) {
                return run.into();
            }
            self.in_name(word, "") + &run[word.len()..]
        })
    }
}
