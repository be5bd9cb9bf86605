//! A DNS proxy's policy denies the clients some names. Their answers for other names confirm that.
//! So does a policy with rules for names, where the proxy denies a name that the DNS pod has.

use whydns_core::observe::Excuse;

use super::network_policy;
use crate::{
    case::{Case, Site, Trouble},
    model::Stage,
    weight::{Symptom, Weight},
};

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    (symptom.impact.hints.excuse? == Excuse::Policy).then(|| {
        Weight::confirmed_alone(
            "These clients are allowed other names",
            format!(
                "Nothing, if these names are meant to be denied. Otherwise: {}",
                symptom.usual_step
            ),
        )
    })
}

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let Site::Proxy(outcome) = trouble.site else { return None };
    let policy = network_policy::proxy_policy(case)?;
    matches!(outcome.rcode()?, "REFUSED" | "NXDOMAIN").then(|| {
        Weight::confirmed(
            Stage::Proxy,
            &policy.name,
            format!(
                "Cilium's DNS proxy gives {outcome} for {}, because the `dns` rules of the {} do not allow that name",
                trouble.query, policy.name
            ),
            format!(
                "Add `matchName: {}` to those rules with {}",
                trouble.query.bare(),
                policy.edit_command
            ),
        )
    })
}
