//! Describes lookups that found nothing although every query was answered.

use whydns_core::{
    observe::{
        Impact, LastAnswer,
        lookups::{Abort, Miss, WrongDomain},
        rules::lookup_failed::LookupFailed,
    },
    phrases::count,
};

use super::{Describe, Words, last_resolved};
use crate::model::Stage;

impl Describe for LookupFailed {
    fn describe(&self, _: &Impact) -> Words {
        let Words { seen, next_step, .. } = miss_words_after(&self.miss, self.last_answer.as_ref());
        let lookups = count(self.lookups, "lookup");
        Words::new(format!("{lookups} by {} found no address. {seen}", self.workload), next_step)
    }

    fn stage(&self, _: &Impact) -> Option<Stage> {
        Some(match self.miss {
            Miss::NoSuchName | Miss::NoSuchRecord | Miss::MixedDenial => Stage::Record,
            Miss::SearchAborted(_) | Miss::WrongClusterDomain(_) => Stage::SearchList,
            Miss::TruncatedNoRetry | Miss::NotClusterDns(_) => Stage::Pod,
            Miss::DeniedByPolicy => Stage::Proxy,
        })
    }
}

/// The same as [`miss_words`] for a name that may have resolved before.
pub fn miss_words_after(miss: &Miss, last: Option<&LastAnswer>) -> Words {
    match (miss, last) {
        (Miss::NoSuchName | Miss::NoSuchRecord, Some(last)) => Words::new(
            format!(
                "The name used to resolve, and the servers now say that it has no address. {}",
                last_resolved(last)
            ),
            "Find out who removed its record, or stop the client from asking for it",
        ),
        _ => miss_words(miss),
    }
}

/// Why the lookup found nothing, as a sentence that can follow one which says that it did.
pub fn miss_words(miss: &Miss) -> Words {
    match miss {
        Miss::NoSuchName => Words::new(
            "The servers say that no such name exists",
            "Check the spelling, and which server should know the name",
        ),
        Miss::NoSuchRecord => Words::new(
            "The name exists, but has no record of the type that was asked for",
            "Check that the client asks for the address family, or the type, that the name has",
        ),
        Miss::SearchAborted(abort) => abort_words(abort),
        Miss::TruncatedNoRetry => Words::new(
            "The reply was truncated, and the client never asked over TCP",
            "musl does that only from version 1.2.4 (Alpine 3.18), so use a newer image, or \
             give the name fewer records",
        ),
        Miss::NotClusterDns(nameserver) => Words::new(
            format!("A name in the cluster was asked of {nameserver}, which is not cluster DNS"),
            "Give a pod with hostNetwork `dnsPolicy: ClusterFirstWithHostNet`, and any other \
             pod `dnsPolicy: ClusterFirst`",
        ),
        Miss::WrongClusterDomain(wrong) => wrong_domain_words(wrong),
        Miss::DeniedByPolicy => Words::new(
            "Cilium's DNS proxy answered NXDOMAIN without asking any server, as it can be set to do for a name that no policy allows",
            "Add the name to `rules.dns` of the pod's CiliumNetworkPolicy, if it should be allowed",
        ),
        Miss::MixedDenial => Words::new(
            "The server had an address of one type, but said for the other type that the name \
             does not exist. The client believed that, as musl does",
            "The server must answer NOERROR for a type that a name lacks. Look for a template \
             or rewrite rule in the Corefile that answers NXDOMAIN to AAAA",
        ),
    }
}

fn abort_words(abort: &Abort) -> Words {
    let stopped = "The client never asked for the name itself";
    match abort {
        Abort::AtRootEntry => Words::new(
            format!(
                "{stopped}. It stopped at the lone dot on resolv.conf's search line, as musl 1.2.1 to 1.2.3 do"
            ),
            "The kubelet copies that dot from the node's resolv.conf. Remove it there, or \
             upgrade the kubelet, and then recreate the pod",
        ),
        Abort::AtEmptyReply { domain } => Words::new(
            format!(
                "{stopped}. It stopped at an empty NOERROR under the search domain {domain}, as musl does"
            ),
            format!(
                "The servers of {domain} should answer NXDOMAIN for names that they lack. Take \
                 it off the search list, or end outside names with a dot"
            ),
        ),
        Abort::AtError { domain } => Words::new(
            format!("{stopped}. It stopped at an error under the search domain {domain}"),
            format!(
                "Pods get that domain from the node's resolv.conf. Take it off there, or make \
                 the upstream answer for {domain}. A name that ends in a dot is not searched for"
            ),
        ),
        Abort::AtDenial { domain } => Words::new(
            format!("{stopped}. It stopped after the NXDOMAIN under the search domain {domain}"),
            "Look for a deadline in the application, or end outside names with a dot",
        ),
    }
}

fn wrong_domain_words(wrong: &WrongDomain) -> Words {
    match wrong {
        WrongDomain::InTheName { real: Some(real) } => Words::new(
            format!("The name is for another cluster domain than this cluster's, which is {real}"),
            format!(
                "End the name in .svc.{real}, or just in .svc so that the search list completes it"
            ),
        ),
        WrongDomain::InTheName { real: None } => Words::new(
            "The name is for a cluster domain that cluster DNS does not serve",
            "End the name in .svc, so that the search list completes it",
        ),
        WrongDomain::InTheSearchList { given } => Words::new(
            format!(
                "The search list is for the cluster domain {given}, which cluster DNS does not serve"
            ),
            "Make the kubelet's clusterDomain the zone that the Corefile gives to its \
             kubernetes plugin, and then recreate the pod",
        ),
    }
}
