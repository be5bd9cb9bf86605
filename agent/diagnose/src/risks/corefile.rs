//! Puts a Corefile's review into words, and compares it with the pods that run it.

use whydns_core::phrases::quoted;

use super::Audit;
use crate::{
    causes::forwarding_loop,
    cluster_dns,
    model::{
        Level, LogEvent, Reading, Risk,
        corefile::{Flaw, Position, Remark, Review},
    },
};

/// The plugins that older versions lack, each with the version that brought it.
const NEWER_PLUGINS: [(&str, [u16; 3]); 8] = [
    ("minimal", [1, 8, 4]),
    ("geoip", [1, 8, 5]),
    ("header", [1, 8, 5]),
    ("tsig", [1, 9, 4]),
    ("view", [1, 10, 0]),
    ("timeouts", [1, 10, 1]),
    ("multisocket", [1, 12, 0]),
    ("nomad", [1, 13, 0]),
];
const REFUSED: &str = "DNS pods that run keep their old configuration, but none can start";

impl<'a> Audit<'a> {
    /// The review of cluster DNS's Corefile, or of each one in the files.
    pub(super) fn reviews(&self) -> Reading<Vec<&'a Review>> {
        if self.search.is_of_files {
            return Ok(self.reader.evidence.reviews.0.values().flatten().flatten().collect());
        }
        let Some(map) = cluster_dns::config_map(self.reader)? else { return Ok(Vec::new()) };
        Ok(Vec::from_iter(self.reader.review(map)?))
    }

    /// The oldest version of CoreDNS that a DNS pod has, if their images tell.
    pub(super) fn version(&self) -> Option<[u16; 3]> {
        let containers = self.reader.dns_pods().ok()?.iter().flat_map(|pod| &pod.spec.containers);
        containers.filter_map(|it| it.image.0).min()
    }

    /// Adds a risk that is about one line.
    fn add_at(&mut self, review: &Review, position: &Position, mut risk: Risk) {
        let start = review.sources.iter().find(|(file, _)| *file == position.file);
        risk.source = start.map(|(_, it)| it.of_line(position.line));
        if !self.search.is_of_files {
            let edit = if position.file.is_some() {
                cluster_dns::custom_edit_command(self.reader)
            } else {
                cluster_dns::edit_command(self.reader)
            };
            risk.message = format!("On {position}: {}", risk.message);
            risk.fix = format!("{}. To edit it: {edit}", risk.fix);
        }
        self.risks.push(risk);
    }
}

pub fn contents(audit: &mut Audit<'_>) -> Reading<()> {
    for review in audit.reviews()? {
        let is_refused = review.remarks.iter().any(|it| in_words(it).level == Level::High);
        for remark in &review.remarks {
            let mut risk = in_words(remark);
            if risk.code == "unknown_directive" && !is_refused && is_refused_by_the_log(audit) {
                risk = Risk::new(
                    "invalid_corefile",
                    Level::High,
                    format!(
                        "CoreDNS's log says that it refuses the file, and whydns does not know this word. {REFUSED}"
                    ),
                    "Remove the line",
                );
            }
            audit.add_at(review, &remark.position, risk);
        }
        versions(audit, review);
        upstreams(audit, review)?;
        loading(audit, review)?;
    }
    Ok(())
}

fn is_refused_by_the_log(audit: &Audit<'_>) -> bool {
    !audit.search.is_of_files && {
        let _ = cluster_dns::read_logs(audit.reader);
        cluster_dns::logged(audit.reader, |it| {
            matches!(it, LogEvent::InvalidCorefile | LogEvent::ReloadFailed)
        })
        .is_some()
    }
}

fn in_words(Remark { flaw, keyword, .. }: &Remark) -> Risk {
    let invalid = |what: String, fix: String| {
        Risk::new("invalid_corefile", Level::High, format!("{what}. {REFUSED}"), fix)
    };
    let lacks = |code, level, harm: &str, line: &str| {
        Risk::new(
            code,
            level,
            format!("There is no `{keyword}`, so {harm}"),
            format!("Add `{line}` to that block"),
        )
    };
    match flaw {
        Flaw::UnclosedBlock => invalid("This block is never closed".into(), "Add its `}`".into()),
        Flaw::StrayBrace => invalid("This `}` closes nothing".into(), "Put it on a line of its own, or remove it".into()),
        Flaw::Misspelt => invalid(format!("`{keyword}` is misspelt"), format!("Write `{keyword}`")),
        Flaw::RemovedOption => invalid(format!("CoreDNS has had no option `{keyword}` since 1.7"), "Remove the line".into()),
        Flaw::Misplaced => invalid(format!("This plugin stands among the options of `{keyword}`"), format!("Close the block of `{keyword}` before it")),
        Flaw::Repeated => invalid(format!("A block may have `{keyword}` only once"), "Merge the two".into()),
        Flaw::BadArguments => invalid(format!("`{keyword}` has a wrong value, or lacks one"), "Correct it. A time needs its unit, as in 5s, and upstreams have only spaces between them".into()),
        Flaw::DuplicateZone => invalid("An earlier block has the same zone and port".into(), "Merge the two".into()),
        Flaw::RemovedPlugin => Risk::new(
            "unknown_directive", Level::Medium,
            format!("CoreDNS's own build no longer has `{keyword}`. Unless yours does, no DNS pod can start"),
            if keyword == "proxy" { "Write `forward`" } else { "Remove it" },
        ),
        Flaw::NamedUpstream => Risk::new("unknown_directive", Level::Medium, "An upstream is neither an address nor a path. CoreDNS up to 1.13 refuses to start with a host's name there", "Give its address"),
        Flaw::Unknown => Risk::new("unknown_directive", Level::Low, "CoreDNS's own build up to 1.13 does not have this word. Unless yours does, no DNS pod can start", "Check it against `coredns -plugins` and that plugin's manual"),
        Flaw::Shadows if keyword.is_empty() => Risk::new("shadowed_zone", Level::High, "This block gets the cluster's names and has no `kubernetes`, so no Service resolves", "Remove the block, or give it `kubernetes`"),
        Flaw::Shadows => Risk::new("shadowed_zone", Level::High, format!("`{keyword}` takes the cluster's names before `kubernetes` can, so no Service resolves"), "Give it a narrower zone, or `fallthrough` if it has that option"),
        Flaw::NotImported => Risk::new("ignored_import", Level::Medium, "The Corefile does not import this file, so it has no effect", "Name it as an `import` expects, which on AKS and k3s is NAME.server or NAME.override"),
        Flaw::Lacks => match keyword.as_str() {
            "lameduck" => Risk {
                fix: "Give `health` a block with `lameduck 5s` on a line of its own".into(),
                ..lacks("no_lameduck", Level::Medium, "a DNS pod stops while nodes still send it queries, and each rollout loses some", "")
            },
            "ready" => lacks("no_ready", Level::Medium, "a new DNS pod cannot say when it has read the Services, and may get queries before", "ready"),
            "cache" => lacks("no_cache", Level::Medium, "every lookup of an outside name goes to the upstream, which may limit the rate", "cache 30"),
            _ => lacks("no_loop", Level::Low, "an upstream that leads back to cluster DNS would fill its memory, with no word of why", "loop"),
        },
    }
}

fn versions(audit: &mut Audit<'_>, review: &Review) {
    let Some(version) = audit.version() else { return };
    let text = |[major, minor, patch]: [u16; 3]| format!("{major}.{minor}.{patch}");
    for (position, plugin) in &review.plugins {
        if let Some((name, since)) =
            NEWER_PLUGINS.iter().find(|(name, since)| *name == plugin.keyword && version < *since)
        {
            let message = format!(
                "`{name}` came with CoreDNS {}, and the DNS pods have {}. {REFUSED}",
                text(*since),
                text(version)
            );
            audit.add_at(
                review,
                position,
                Risk::new(
                    "invalid_corefile",
                    Level::High,
                    message,
                    "Upgrade CoreDNS, or remove the line",
                ),
            );
        }
    }
}

fn upstreams(audit: &mut Audit<'_>, review: &Review) -> Reading<()> {
    let Some((route, port)) = review.outside.as_ref().filter(|(route, _)| route.doubt.is_none())
    else {
        return Ok(());
    };
    let Some(handler) = &route.handler else {
        let start = route.block.clone().unwrap_or(Position { file: None, line: 1 });
        let risk = Risk::new(
            "no_upstream",
            Level::Medium,
            "Nothing takes names outside the cluster, so none of them resolves",
            "Add `forward . /etc/resolv.conf` to a block for the root",
        );
        audit.add_at(review, &start, risk);
        return Ok(());
    };
    let own =
        if audit.search.is_of_files { &[][..] } else { &audit.reader.dns_service()?.addresses };
    if let Some(server) = handler
        .upstreams
        .iter()
        .find(|it| forwarding_loop::is_itself((it.ip, it.port).into(), Some(*port), own))
    {
        let message = format!(
            "The upstream {} is cluster DNS itself, so queries for outside names loop",
            server.ip
        );
        audit.add_at(
            review,
            &handler.position,
            Risk::new(
                "forwarding_loop",
                Level::High,
                message,
                "Forward to /etc/resolv.conf, or to a resolver outside the cluster",
            ),
        );
    }
    Ok(())
}

/// Without `reload`, a pod keeps the Corefile that it started with.
fn loading(audit: &mut Audit<'_>, review: &Review) -> Reading<()> {
    let Some(changed_at) =
        review.changed_at.filter(|_| !review.has("reload") && review.domain.is_some())
    else {
        return Ok(());
    };
    let pods = audit
        .reader
        .dns_pods()?
        .iter()
        .filter(|pod| pod.status.container_statuses.iter().all(|it| it.restart_count == 0));
    let is_safe = audit.risks.iter().all(|it| it.level < Level::High);
    if let Some(pod) = pods
        .map(|pod| &pod.metadata)
        .find(|it| it.creation_timestamp.is_some_and(|time| time < changed_at))
    {
        let message = format!(
            "The Corefile was changed at {} UTC and has no `reload`, so {} still runs the old one. The change will take effect whenever a pod restarts",
            changed_at.strftime("%F %T"),
            pod.name
        );
        let owner = pod.workload();
        let fix = if is_safe {
            format!(
                "`kubectl -n {} rollout restart {} {}`",
                quoted(&pod.namespace),
                owner.kind.to_lowercase(),
                quoted(&owner.name)
            )
        } else {
            "Do not restart the DNS pods before the high risks are mended".into()
        };
        audit.add("corefile_not_loaded", Level::Medium, message, fix);
    }
    Ok(())
}
