//! Judges pods with no agent to say which engine their node has, and perhaps with no sight of the DNS pods.

use std::{collections::BTreeMap, net::Ipv4Addr, rc::Rc};

use super::{
    calico::CalicoPolicy,
    cilium::CiliumPolicy,
    cluster_wide::{ADMIN, BASELINE, CLUSTER, ClusterPolicy, OF_EKS},
    evaluate::{Judgement, Nameserver, Namespace, Policies, judge_parties},
    flow::{NAME_LABEL, Party, Policy},
    kubernetes::NetworkPolicy,
};
use crate::{
    model::{
        Reading,
        kubernetes::{Labels, ObjectFilter, Pod, PodIp, Scope},
    },
    reader::Reader,
};

/// The most DNS pods that a pod is judged against. They differ only in their addresses.
const MAX_DNS_PODS: usize = 3;

pub struct PolicyOutline {
    /// The cluster-wide policies are under the empty name.
    by_namespace: BTreeMap<String, Vec<Rc<dyn Policy>>>,
    labels: BTreeMap<String, Labels>,
    dns_pods: Vec<Pod>,
    /// Why some kind of policy could not be read.
    pub unread: Option<String>,
}

impl PolicyOutline {
    /// Every policy of every kind.
    pub fn of_cluster(reader: &Reader<'_>) -> Reading<Self> {
        let mut policies = Policies::default();
        let needed = policies.add::<NetworkPolicy>(Scope::Cluster, reader);
        let other_kinds = [
            Policies::add::<CiliumPolicy<false>>,
            Policies::add::<CiliumPolicy<true>>,
            Policies::add::<CalicoPolicy<false>>,
            Policies::add::<CalicoPolicy<true>>,
            Policies::add::<ClusterPolicy<ADMIN>>,
            Policies::add::<ClusterPolicy<BASELINE>>,
            Policies::add::<ClusterPolicy<CLUSTER>>,
            Policies::add::<ClusterPolicy<OF_EKS>>,
        ];
        for add in other_kinds {
            let _ = add(&mut policies, Scope::Cluster, reader);
        }
        let namespaces = reader.list::<Namespace>(Scope::Cluster, ObjectFilter::All);
        let dns_pods = reader.dns_pods();
        needed?;
        Ok(Self::new(policies, namespaces?, dns_pods?))
    }

    /// What the owner of one namespace can read.
    pub fn of_namespace(name: &str, reader: &Reader<'_>) -> Reading<Self> {
        let mut policies = Policies::default();
        policies.add::<NetworkPolicy>(Scope::Namespace(name.into()), reader)?;
        Ok(Self::new(policies, Vec::new(), &[]))
    }

    fn new(policies: Policies, namespaces: Vec<Namespace>, dns_pods: &[Pod]) -> Self {
        let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
        for policy in policies.all {
            by_namespace.entry(policy.metadata().namespace.clone()).or_default().push(policy);
        }
        let running = dns_pods.iter().filter(|pod| !pod.addresses().is_empty());
        let mut dns_pods = Vec::from_iter(running.take(MAX_DNS_PODS).cloned());
        if dns_pods.is_empty() {
            dns_pods.push(presumed_dns_pod());
        }
        let labels = namespaces.into_iter().map(|it| (it.metadata.name, it.metadata.labels));
        Self { by_namespace, labels: labels.collect(), dns_pods, unread: policies.unread }
    }

    /// The pod that queries to cluster DNS are taken to reach.
    pub fn dns_pod(&self) -> &Pod {
        &self.dns_pods[0]
    }

    pub fn judge(&self, pod: &Pod, nameserver: Nameserver) -> Judgement {
        let (home, of_dns) = (&pod.metadata.namespace, &self.dns_pod().metadata.namespace);
        let mut namespaces = vec!["", home, of_dns];
        namespaces.dedup();
        let all = namespaces.into_iter().filter_map(|name| self.by_namespace.get(name)).flatten();
        let policies = Policies { all: all.cloned().collect(), unread: None };
        let [own_labels, dns_labels] = [home, of_dns].map(|name| {
            self.labels.get(name).cloned().unwrap_or([(NAME_LABEL.into(), name.clone())].into())
        });
        let dns_pods = self.dns_pods.iter().map(|pod| Party::of(pod, &dns_labels)).collect();
        judge_parties(&policies, &Party::of(pod, &own_labels), dns_pods, nameserver, None)
    }
}

/// A DNS pod as most clusters have it. Its lack of a name marks it as presumed.
fn presumed_dns_pod() -> Pod {
    let mut pod = Pod::default();
    pod.metadata.namespace = "kube-system".into();
    pod.metadata.labels.insert("k8s-app".into(), "kube-dns".into());
    pod.status.pod_ips.push(PodIp { ip: Ipv4Addr::UNSPECIFIED.into() });
    pod
}
