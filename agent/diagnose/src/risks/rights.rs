//! Whether CoreDNS may read what it serves. It keeps its records without those rights, but only until it restarts.

use serde::{Deserialize, Serialize};
use serde_json::json;
use whydns_core::phrases::{listed, quoted};

use super::{
    Audit,
    objects::{Named, apply},
};
use crate::model::{Level, Reading, kubernetes::ApiObject};

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Binding {
    subjects: Option<Vec<Subject>>,
    role_ref: Named,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Subject {
    kind: String,
    name: String,
    namespace: String,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Role {
    metadata: Named,
    rules: Option<Vec<Rule>>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Rule {
    api_groups: Vec<Term>,
    resources: Vec<Term>,
    verbs: Vec<Term>,
}

/// The words of a rule that matter here.
#[derive(Clone, Copy, Deserialize, PartialEq, Serialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
enum Term {
    #[serde(alias = "*")]
    Any,
    #[serde(alias = "")]
    Core,
    #[serde(alias = "discovery.k8s.io")]
    Discovery,
    #[serde(alias = "services")]
    Services,
    #[serde(alias = "namespaces")]
    Namespaces,
    #[serde(alias = "endpoints")]
    Endpoints,
    #[serde(alias = "endpointslices")]
    EndpointSlices,
    #[serde(alias = "list")]
    List,
    #[serde(alias = "watch")]
    Watch,
    #[serde(other)]
    Other,
}

impl ApiObject for Binding {
    const RESOURCE: &str = "rbac.authorization.k8s.io/v1/clusterrolebindings";
}

impl ApiObject for Role {
    const RESOURCE: &str = "rbac.authorization.k8s.io/v1/clusterroles";
}

pub fn of_coredns(audit: &mut Audit<'_>) -> Reading<()> {
    if !audit.reviews()?.iter().any(|it| it.uses_own_account) {
        return Ok(());
    }
    let (bindings, roles) = (audit.all::<Binding>(), audit.all::<Role>());
    let (bindings, roles) = (bindings?, roles?);
    let Some(pod) = audit.reader.dns_pods()?.first() else { return Ok(()) };
    let (namespace, account) =
        (&pod.metadata.namespace, pod.spec.service_account_name.as_deref().unwrap_or("default"));
    let other_names = [
        "system:authenticated".into(),
        "system:serviceaccounts".into(),
        format!("system:serviceaccounts:{namespace}"),
        format!("system:serviceaccount:{namespace}:{account}"),
    ];
    let is_it = |it: &Subject| {
        (it.kind == "ServiceAccount" && it.name == account && it.namespace == *namespace)
            || other_names.contains(&it.name)
    };
    let bound = Vec::from_iter(
        bindings
            .iter()
            .filter(|it| it.subjects.iter().flatten().any(is_it))
            .map(|it| &it.role_ref.name),
    );
    let rules = Vec::from_iter(
        roles
            .iter()
            .filter(|it| bound.contains(&&it.metadata.name))
            .flat_map(|it| it.rules.iter().flatten()),
    );
    let has = |terms: &[Term], term| terms.contains(&term) || terms.contains(&Term::Any);
    let may_read = |group, resource| {
        [Term::List, Term::Watch].into_iter().all(|verb| {
            rules.iter().any(|it| {
                has(&it.api_groups, group) && has(&it.resources, resource) && has(&it.verbs, verb)
            })
        })
    };
    // Versions before 1.8.1 read Endpoints.
    let may_be_old =
        audit.version().is_none_or(|it| it < [1, 8, 1]) && may_read(Term::Core, Term::Endpoints);
    let needed = [
        (Term::Core, Term::Services),
        (Term::Core, Term::Namespaces),
        (Term::Discovery, Term::EndpointSlices),
    ];
    let lacking = needed.into_iter().filter(|&(group, resource)| {
        !(may_read(group, resource) || group == Term::Discovery && may_be_old)
    });
    let lacking = Vec::from_iter(lacking.map(|(_, resource)| resource));
    if !lacking.is_empty() {
        let role = json!({
            "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": "coredns-records"},
            "rules": [{"apiGroups": ["", "discovery.k8s.io"], "resources": ["services", "namespaces", "endpointslices"], "verbs": ["list", "watch"]}],
        });
        let message = format!(
            "No ClusterRole lets {namespace}/{account} list and watch {}. Running DNS pods miss every change, and new ones never become ready",
            listed(lacking)
        );
        let bind = format!(
            "`kubectl create clusterrolebinding coredns-records --clusterrole coredns-records --serviceaccount {}`",
            quoted(&format!("{namespace}:{account}"))
        );
        audit.add("missing_rights", Level::High, message, format!("{} and {bind}", apply(role)));
    }
    Ok(())
}
