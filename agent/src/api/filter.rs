//! Selects the queries that one reader wants.

use std::{collections::BTreeMap, str::FromStr};

use serde::{Deserialize, Serialize};
use whydns_core::{facts::Facts, observe::ClientId, wire::dns::Name};
use wildmatch::WildMatch;

use crate::flags::{lower_case, object_name, pod_ref::pod_text};

/// A selection as it is typed, and as it is sent to an agent.
#[derive(Clone, Debug, Default, Deserialize, Serialize, clap::Args)]
#[command(next_help_heading = "Filters")]
pub struct Selection {
    /// Only pods in this namespace
    #[arg(short, long, value_parser = object_name)]
    pub namespace: Option<String>,
    /// The same as the argument POD
    #[arg(long, value_parser = pod_text)]
    pub pod: Option<String>,
    /// Only pods with these labels, such as app=api,tier!=db
    #[arg(short = 'l', long, value_parser = |text: &str| text.parse::<Selector>().map(|_| text.to_owned()))]
    pub selector: Option<String>,
    /// Only names that match, such as '*.shop.svc.*'
    #[arg(long, value_name = "GLOB", value_parser = lower_case)]
    pub name: Option<String>,
    /// Only queries whose verdict is not ok, or lookups that did not resolve
    #[arg(long)]
    pub failures: bool,
    /// Whether lookups are wanted in place of queries. Only `trace` has a flag for it.
    #[arg(skip)]
    #[serde(default)]
    pub lookups: bool,
    /// Only the pods of this workload. A command works it out from what `--pod` names.
    #[arg(skip)]
    pub workload: Option<String>,
}

impl Selection {
    /// Whether it selects by something that only the Kubernetes API knows about a pod.
    pub fn needs_kubernetes(&self) -> bool {
        self.namespace.is_some() || self.pod.is_some() || self.selector.is_some()
    }
}

/// A [`Selection`] with its label selector and its glob parsed, ready to test queries.
pub struct Filter {
    selection: Selection,
    selector: Selector,
    name: Option<WildMatch>,
}

impl Filter {
    /// Parses `selection`, and fails if its label selector is invalid.
    pub fn new(selection: Selection) -> Result<Self, String> {
        let selector = selection.selector.as_deref().unwrap_or_default().parse()?;
        let name = selection
            .name
            .as_deref()
            .map(|glob| WildMatch::new(glob.strip_suffix('.').unwrap_or(glob)));
        Ok(Self { selection, selector, name })
    }

    pub fn failures_only(&self) -> bool {
        self.selection.failures
    }

    pub fn wants_lookups(&self) -> bool {
        self.selection.lookups
    }

    /// Whether the client passes the filters by namespace, pod and label. If any of those is set, a
    /// client that is not a known pod does not pass.
    pub fn selects_client(&self, client_id: ClientId, facts: &Facts) -> bool {
        let Selection { namespace, pod, workload, .. } = &self.selection;
        !self.selection.needs_kubernetes()
            || client_id.identity(facts).is_some_and(|identity| {
                namespace.as_deref().is_none_or(|namespace| namespace == &*identity.namespace)
                    && pod.as_deref().is_none_or(|pod| pod == &*identity.name)
                    && workload.as_deref().is_none_or(|workload| workload == &*identity.workload)
                    && self.selector.matches(&identity.labels)
            })
    }

    /// Whether the name matches the glob, if there is one. The final dot is left off
    /// both, so it is optional in the glob.
    pub fn selects_name(&self, name: Option<&Name>) -> bool {
        self.name.as_ref().is_none_or(|glob| {
            name.map(Name::text).is_some_and(|name| glob.matches(&name[..name.len() - 1]))
        })
    }
}

/// A Kubernetes label selector.
#[derive(Debug, Default)]
struct Selector(Vec<Requirement>);

/// One term of a label selector.
#[derive(Debug)]
struct Requirement {
    key: String,
    /// The values of which the label must have one. `None` asks only that the label exists.
    values: Option<Vec<String>>,
    /// Whether the term asks for the opposite, as `!=`, `notin` and `!key` do.
    negated: bool,
}

impl Selector {
    fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.0.iter().all(|Requirement { key, values, negated }| {
            let is_listed = |value| values.as_ref().is_none_or(|values| values.contains(value));
            labels.get(key).is_some_and(is_listed) != *negated
        })
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Commas separate the terms, except inside the parentheses of a set.
        let mut in_set = false;
        let terms = text.split(|c| {
            in_set = c == '(' || (in_set && c != ')');
            c == ',' && !in_set
        });
        let parse = |term: &str| {
            requirement(term).ok_or(format!("{term:?} is none of key=value, key!=value, key in (a,b), key notin (a,b), key and !key"))
        };
        terms
            .map(str::trim)
            .filter(|term| !term.is_empty())
            .map(parse)
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

/// Parses one term of a label selector.
fn requirement(term: &str) -> Option<Requirement> {
    let (key, values, negated) = if let Some((head, set)) = term.split_once('(') {
        let (key, operator) = head.trim().split_once(char::is_whitespace)?;
        let negated = match operator.trim() {
            "in" => false,
            "notin" => true,
            _ => return None,
        };
        (key, Some(set.strip_suffix(')')?.split(',').collect()), negated)
    } else if let Some((key, value)) = term.split_once("!=") {
        (key, Some(vec![value]), true)
    } else if let Some((key, value)) = term.split_once("==").or(term.split_once('=')) {
        (key, Some(vec![value]), false)
    } else {
        (term.strip_prefix('!').unwrap_or(term), None, term.starts_with('!'))
    };
    let valid_word = |text: &str| {
        let text = text.trim();
        text.chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c))
            .then(|| text.to_owned())
    };
    let values = match values {
        Some(values) => Some(values.into_iter().map(valid_word).collect::<Option<_>>()?),
        None => None,
    };
    Some(Requirement { key: valid_word(key).filter(|key| !key.is_empty())?, values, negated })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_mean_what_they_do_to_kubectl() {
        let labels = BTreeMap::from([("app".into(), "api".into()), ("tier".into(), "web".into())]);
        for (selector, expected) in [
            ("app=api", true),
            (" app == api , tier != db ", true),
            ("app in (db, api),tier", true),
            ("app notin (db,api)", false),
            ("zone!=a,!zone", true),
            ("!app", false),
            ("app=API", false),
        ] {
            assert_eq!(
                selector.parse::<Selector>().unwrap().matches(&labels),
                expected,
                "{selector}"
            );
        }
        for bad in ["=api", "app in (a", "app near (a)", "app api", "app=a=b"] {
            assert!(bad.parse::<Selector>().is_err(), "{bad}");
        }
    }
}
