//! Reads as much of a Corefile as it takes to find the mistakes that break a cluster's DNS.

use std::net::{IpAddr, SocketAddr};

use whydns_core::phrases::listed;

use crate::protocol::audit::{Grade, Item};

/// One line in a server block that names a plugin, with the words after the name.
struct Directive {
    /// The port of its server block, if that is for the root and so takes what no other block does.
    root_port: Option<u16>,
    plugin: String,
    arguments: Vec<String>,
    /// The words of its own block, if it has one.
    options: Vec<String>,
}

fn directives(text: &str) -> Vec<Directive> {
    let mut all: Vec<Directive> = Vec::new();
    let mut depth = 0_usize;
    let mut root_port = None;
    for line in text.lines() {
        let line = line.split('#').next().unwrap_or_default().to_lowercase();
        let mut is_first = true;
        for word in line.split_whitespace() {
            match (word, depth, all.last_mut()) {
                ("{", ..) => depth += 1,
                ("}", ..) => {
                    depth = depth.saturating_sub(1);
                    root_port = root_port.filter(|_| depth > 0);
                }
                (zone, 0, _) => {
                    let zone = zone.trim_start_matches("dns://");
                    let (zone, port) = zone.split_once(':').unwrap_or((zone, "53"));
                    root_port =
                        root_port.or(port.parse().ok().filter(|_| matches!(zone, "" | ".")));
                }
                (plugin, 1, _) if is_first => all.push(Directive {
                    root_port,
                    plugin: plugin.into(),
                    arguments: Vec::new(),
                    options: Vec::new(),
                }),
                (word, 1, Some(last)) => last.arguments.push(word.into()),
                (word, _, last) => last.into_iter().for_each(|it| it.options.push(word.into())),
            }
            is_first = word == "{";
        }
    }
    all
}

/// Judges a Corefile. `own_addresses` are those that lead back to cluster DNS, and `pod_domain` is
/// the cluster domain in some pod's search list.
pub fn judge(text: &str, own_addresses: &[IpAddr], pod_domain: Option<&str>) -> Vec<Item> {
    let all = directives(text);
    let of = |plugin: &'static str| all.iter().filter(move |it| it.plugin == plugin);
    let zones = of("kubernetes").flat_map(|it| &it.arguments).map(|it| it.trim_end_matches('.'));
    let zones: Vec<_> = zones.filter(|zone| !zone.ends_with(".arpa")).collect();
    // A block on another port than the one that pods are sent to serves some other purpose.
    let ports = all.iter().filter_map(|it| it.root_port);
    let port = ports.min_by_key(|&port| port != 53).or(Some(53));
    let to_the_world = of("forward")
        .filter(|it| it.root_port == port && it.arguments.first().is_some_and(|it| it == "."));
    let upstreams: Vec<_> = to_the_world.flat_map(|it| &it.arguments[1..]).collect();
    let mut troubles = Vec::new();
    if let Some(domain) = pod_domain.filter(|it| !zones.is_empty() && !zones.contains(it)) {
        troubles.push(format!(
            "it serves the cluster as {}, but the pod searches {domain}: make the kubelet's \
             clusterDomain agree",
            listed(&zones)
        ));
    }
    // An imported file may have the rest.
    if upstreams.is_empty() && !all.iter().any(|it| it.root_port == port && it.plugin == "import") {
        troubles.push("it has no `forward .` for the root, so no outside name is resolved".into());
    }
    // On another port of its own pod there can be another server, such as a sidecar.
    let leads_back = |upstream: &&&String| {
        let on_usual_port = upstream.parse::<IpAddr>().map(|ip| SocketAddr::new(ip, 53));
        on_usual_port.or(upstream.parse()).is_ok_and(|to| {
            (to.ip().is_loopback() && Some(to.port()) == port) || own_addresses.contains(&to.ip())
        })
    };
    if let Some(upstream) = upstreams.iter().find(leads_back) {
        troubles.push(format!(
            "it forwards to {upstream}, which is cluster DNS itself, so queries loop"
        ));
    }
    let denies_aaaa = |it: &Directive| {
        it.arguments.iter().any(|it| it == "aaaa") && it.options.iter().any(|it| it == "nxdomain")
    };
    if of("template").any(denies_aaaa) {
        troubles.push(
            "a template answers NXDOMAIN to AAAA, and musl then drops the name's IPv4 address too: \
             make it `rcode NOERROR`"
                .into(),
        );
    }
    if troubles.is_empty() {
        let serves = (!zones.is_empty()).then(|| format!("serves {}", listed(&zones)));
        let forwards =
            (!upstreams.is_empty()).then(|| format!("forwards to {}", listed(&upstreams)));
        let summary = Vec::from_iter(serves.into_iter().chain(forwards)).join(", and ");
        return vec![Item::new("corefile", Grade::Ok, summary)];
    }
    troubles.into_iter().map(|trouble| Item::new("corefile", Grade::Note, trouble)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const USUAL: &str = "corp.test:53 {\n forward . 10.9.9.9\n}\n.:53 {\n errors\n\
        kubernetes cluster.local in-addr.arpa ip6.arpa {\n pods insecure\n }\n\
        forward . /etc/resolv.conf { # the node's\n max_concurrent 1000\n }\n cache 30\n}\n";

    fn told(text: &str, domain: &str) -> Vec<String> {
        let items = judge(text, &["10.96.0.10".parse().unwrap()], Some(domain));
        items.into_iter().map(|item| item.message).collect()
    }

    #[test]
    fn the_usual_corefile_is_summed_up_however_it_was_saved() {
        for text in [USUAL, &USUAL.replace('\n', "\r\n\t"), &USUAL.replace(".local", ".Local.")] {
            assert_eq!(
                told(text, "cluster.local"),
                ["serves cluster.local, and forwards to /etc/resolv.conf"]
            );
        }
        let with_sidecar = USUAL.replace("/etc/resolv.conf", "127.0.0.1:5353");
        let with_relay = format!(".:5353 {{\n forward . 127.0.0.1\n}}\n{USUAL}");
        for text in [with_sidecar, with_relay] {
            assert!(told(&text, "cluster.local")[0].starts_with("serves"), "{text}");
        }
    }

    #[test]
    fn each_mistake_is_named_alone() {
        let changed = |old, new| told(&USUAL.replace(old, new), "cluster.local");
        for (messages, expected) in [
            (told(USUAL, "corp"), "the pod searches corp"),
            (changed("forward . /etc/resolv.conf", "health"), "no `forward .`"),
            (changed("/etc/resolv.conf", "8.8.8.8 10.96.0.10:53"), "10.96.0.10:53, which is"),
            (changed("/etc/resolv.conf", "127.0.0.53"), "so queries loop"),
            (changed(" errors", " template ANY AAAA {\n rcode NXDOMAIN\n }"), "musl"),
        ] {
            assert!(messages.len() == 1 && messages[0].contains(expected), "{messages:?}");
        }
    }
}
