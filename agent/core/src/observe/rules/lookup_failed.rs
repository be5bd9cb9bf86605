//! A workload keeps looking up a name in vain, although every query for it is answered.

use std::{hash::BuildHasher, sync::Arc, time::Duration};

use foldhash::{HashMap, fast::RandomState};
use serde::{Deserialize, Serialize};
use strum::VariantNames;

use super::{
    rule::{CaseView, Event, Proof, Rule, RuleContext, RuleMatch, RuleOptions},
    signal::{Details, SignalData, Subject},
};
use crate::{
    facts::Facts,
    observe::{
        IDLE,
        impact::Impact,
        lookups::{Abort, Lookup, LookupEnd, Miss, MissReason},
        memory::{LastAnswer, NameDigest},
        verdict::ClientId,
    },
    time::Time,
    wire::dns::{Qtype, Question},
};

/// How often a name must be looked up in vain. Many programs try a name once or twice as they start,
/// only to see where they are running.
const REPEATS: u32 = 3;
/// How long a lookup that found nothing is remembered for that.
const REMEMBERED: Duration = IDLE;
/// The most names that are counted. When that many are, those that were missed only once make way.
const MAX_NAMES: usize = 4096;
/// The first labels of names that programs ask for to learn where they run, and expect to be missing.
const PROBES: [&[u8]; 4] = [b"metadata", b"instance-data", b"wpad", b"ipv4only"];

/// What stands for the workload of the node's own lookups.
pub const NODE_WORKLOAD: &str = "the node or its hostNetwork pods";

/// Keeps a case for each workload and cause. A match's amount is its number of lookups.
#[derive(Default)]
pub struct LookupFailedRule {
    /// By a digest of the workload and the name: when it was last missed, and how often it has been.
    missed: HashMap<u64, (Time, u32)>,
    hasher: RandomState,
}

/// Whether a miss of this question is to be expected. Most names lack most types of record, and
/// clients ask for SRV, TXT, PTR or AAAA only in case there is one.
pub fn is_only_probed_for(question: &Question) -> bool {
    question.qtype != Qtype::A
        || question.name.labels().next().is_none_or(|first| PROBES.contains(&first))
}

impl Rule for LookupFailedRule {
    /// The cause, and whether it is the cluster's fault or the name used to resolve. Each has its own share of cases,
    /// so that mistakes cannot crowd those out.
    type Reason = (MissReason, bool);
    /// The workload's name, the cause with its evidence, and the name if that used to resolve.
    type Detail = (Arc<str>, Miss, Option<NameDigest>);
    type Signal = LookupFailed;

    const OPTIONS: RuleOptions = RuleOptions { has_unbounded_detail: true, ..RuleOptions::DEFAULT };

    #[inline(always)]
    fn observe(&mut self, event: Event<'_>, context: &RuleContext<'_>) -> Option<RuleMatch<Self>> {
        match event {
            Event::Lookup(lookup, known) => self.count_miss(lookup, known, context),
            Event::Sweep => {
                self.expire(context.now);
                None
            }
            _ => None,
        }
    }

    fn proof(view: &CaseView<'_, Self>) -> Proof {
        // If every outside name gets that error, the search domain is only the first to meet it.
        let is_at_an_error = view.detail.1.stops_at_an_error();
        let mut paths = view.traffic.paths_to(view.case.example.destination());
        let others_resolve = paths.any(|path| path.answered_outside > view.case.since);
        let is_fault = view.detail.1.is_the_clusters_fault() && (!is_at_an_error || others_resolve);
        if is_fault { Proof::Full } else { Proof::Notice }
    }

    fn signal(view: &CaseView<'_, Self>) -> LookupFailed {
        let (workload, miss, known) = view.detail.clone();
        let now = view.facts.calendar.date(view.now);
        let last_answer = known
            .and_then(|digest| view.memory.get(digest, now))
            .filter(|it| it.time < view.facts.calendar.date(view.case.last_bad));
        LookupFailed {
            last_answer: last_answer.cloned(),
            workload,
            miss,
            lookups: view.case.amount,
            names: view.case.typed_names(),
        }
    }
}

impl LookupFailedRule {
    fn count_miss(
        &mut self,
        lookup: &Lookup<'_>,
        known: Option<NameDigest>,
        context: &RuleContext<'_>,
    ) -> Option<RuleMatch<Self>> {
        let LookupEnd::Missed(miss) = &lookup.end else { return None };
        let question = lookup.question();
        if is_only_probed_for(&question) || may_be_a_caches(lookup, context.facts) {
            return None;
        }
        let workload = workload_of(lookup.client_id, context.facts);
        // If the search list is at fault, different names fail for one reason and count together.
        let is_about_the_name = !miss.is_the_clusters_fault() || *miss == Miss::MixedDenial;
        let name = is_about_the_name.then_some(&question.name);
        let key = self.hasher.hash_one((&workload, name, miss));
        if self.missed.len() >= MAX_NAMES && !self.missed.contains_key(&key) {
            return None;
        }
        let (last, times) = self.missed.entry(key).or_default();
        *last = context.now;
        *times = times.saturating_add(1);
        // The first match brings the earlier lookups with it.
        let amount = if *times == REPEATS { REPEATS.into() } else { 1 };
        let is_denied = matches!(miss, Miss::NoSuchName | Miss::NoSuchRecord);
        let reason =
            (miss.reason(), miss.is_the_clusters_fault() || (is_denied && known.is_some()));
        (*times >= REPEATS).then(|| {
            RuleMatch::new(reason, None, (workload, miss.clone(), known.filter(|_| is_denied)))
                .with_amount(amount)
        })
    }

    fn expire(&mut self, now: Time) {
        let is_full = self.missed.len() >= MAX_NAMES;
        self.missed.retain(|_, (last, times)| now < *last + REMEMBERED && (*times > 1 || !is_full));
    }
}

/// A cache on the node passes on only the steps of a search that it has no answer for. They look like the node's own
/// lookups, which stop short.
fn may_be_a_caches(lookup: &Lookup<'_>, facts: &Facts) -> bool {
    lookup.client_id == ClientId::Node
        && facts.node.environment.cache.is_some()
        && !facts.is_local(lookup.deciding.asked.to.ip)
}

fn workload_of(client_id: ClientId, facts: &Facts) -> Arc<str> {
    match client_id {
        ClientId::Pod(pod) => {
            facts.pods.get(&pod).map_or("a pod".into(), |it| it.workload_label().into())
        }
        ClientId::Node => NODE_WORKLOAD.into(),
        ClientId::Address(ip) => ip.to_string().into(),
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct LookupFailed {
    pub workload: Arc<str>,
    pub miss: Miss,
    pub lookups: u64,
    #[serde(default)]
    pub names: Vec<String>,
    /// When the name last resolved, if it ever did.
    #[serde(default)]
    pub last_answer: Option<LastAnswer>,
}

impl SignalData for LookupFailed {
    const REASONS: &[&str] = MissReason::VARIANTS;

    fn reason(&self) -> Option<&str> {
        Some(self.miss.reason().into())
    }

    fn details(&self) -> Details {
        Details {
            names: self.names.clone(),
            last_answer: self.last_answer.clone(),
            ..Details::default()
        }
    }

    /// A fault of the cluster is one, whichever workloads it hits. A mistake is its workload's own.
    fn subject(&self, impact: &Impact) -> Subject {
        if self.miss.is_the_clusters_fault() { Subject::Cluster } else { Subject::workload(impact) }
    }

    fn variant(&self) -> &'static str {
        match &self.miss {
            Miss::SearchAborted(Abort::AtRootEntry) => "root_entry",
            Miss::SearchAborted(Abort::AtEmptyReply { .. }) => "empty_reply",
            Miss::SearchAborted(Abort::AtError { .. }) => "error",
            _ if self.last_answer.is_some() => "used_to_resolve",
            _ => "",
        }
    }
}

#[cfg(any(test, feature = "testing"))]
pub mod tests {
    use crate::testing::scenario::prelude::*;

    const KUBELETS_LIST: Step = Given(|facts, _| search_list(facts, ""));
    const THE_CLUSTERS: Fate = Replied(|query| build::denial(query, 2));
    const THE_ROOTS: Fate = Replied(|query| build::denial(query, 0));

    const fn ask(name: &'static str, fate: Fate) -> Step {
        Ask(Queries { name, fate, ..ONE })
    }

    const LEDGER: &[Step] = &[
        ask("ledger.shop.svc.cluster.local", THE_CLUSTERS),
        ask("ledger.svc.cluster.local", THE_CLUSTERS),
        ask("ledger.cluster.local", THE_CLUSTERS),
        ask("ledger", THE_ROOTS),
        Wait(100),
    ];
    const OUTSIDE_IN_THE_CLUSTER: Step = Repeat(
        1,
        &[
            ask("example.com.shop.svc.cluster.local", THE_CLUSTERS),
            ask("example.com.svc.cluster.local", THE_CLUSTERS),
            ask("example.com.cluster.local", THE_CLUSTERS),
        ],
    );

    const REFUSED_UNDER_A_DOMAIN: &[Step] = &[
        Ask(Queries { name: "example.com.corp.test", fate: NXDOMAIN, ..ONE }),
        Wait(1),
        Ask(Queries { name: "example.com.isp.test", fate: Answered(5), ..ONE }),
        Wait(6000),
    ];

    pub const SCENARIOS: &[Scenario] = &[
        Scenario {
            name: "a denial that Cilium's proxy makes up is its policy's",
            steps: &[
                Given(cilium),
                Repeat(
                    3,
                    &[
                        Ask(Queries { name: "www.example.com", fate: AnsweredByProxy(3), ..ONE }),
                        Wait(1500),
                    ],
                ),
            ],
            verdicts: &[("ok", 3)],
            findings: &["~lookup_failed/denied_by_policy"],
        },
        Scenario {
            name: "an error under a search domain that ends the search is a fault once other outside names resolve",
            steps: &[
                Given(|facts, _| {
                    whole_resolv_conf(
                        facts,
                        "nameserver 172.20.0.10\nsearch corp.test isp.test\noptions ndots:5",
                    )
                }),
                Repeat(4, REFUSED_UNDER_A_DOMAIN),
            ],
            verdicts: &[("error_answer/refused", 4), ("ok", 4)],
            findings: &[
                "~error_answer/refused",
                "~lookup_failed/search_aborted",
                "+lookup_failed/search_aborted",
                "~error_answer/refused <",
            ],
        },
        Scenario {
            name: "a name that is missed three times is a notice, until it resolves",
            steps: &[
                Given(kubernetes),
                KUBELETS_LIST,
                Repeat(3, LEDGER),
                Wait(500),
                ask("ledger.shop.svc.cluster.local", ONE.fate),
                Wait(2000),
            ],
            verdicts: &[("ok", 13)],
            findings: &["~lookup_failed/no_such_name", "-lookup_failed/no_such_name"],
        },
        Scenario {
            name: "the steps that a node's cache passes on are no lookups of the node's",
            steps: &[
                Given(node_local_cache),
                Repeat(
                    4,
                    &[
                        Ask(Queries {
                            name: "example.com.cluster.local",
                            is_the_nodes: true,
                            fate: THE_CLUSTERS,
                            ..ONE
                        }),
                        Wait(2000),
                    ],
                ),
            ],
            verdicts: &[("ok", 4)],
            findings: &[],
        },
        Scenario {
            name: "a record that has been deleted is told with when it last resolved, and to what",
            steps: &[
                ask("pg.corp.example", Replied(build::private_reply)),
                Wait(60_000),
                Repeat(
                    3,
                    &[ask("pg.corp.example", Replied(|query| build::denial(query, 2))), Wait(6000)],
                ),
            ],
            verdicts: &[("ok", 4)],
            findings: &["~lookup_failed/no_such_name"],
        },
        Scenario {
            name: "a name that is missed twice is no finding",
            steps: &[KUBELETS_LIST, Repeat(2, LEDGER)],
            verdicts: &[("ok", 8)],
            findings: &[],
        },
        Scenario {
            name: "names and types that are only probed for are no finding",
            steps: &[Repeat(
                9,
                &[
                    ask("metadata.google.internal", NXDOMAIN),
                    Ask(Queries {
                        name: "_grpclb._tcp.db",
                        qtype: Qtype(33),
                        fate: NXDOMAIN,
                        ..ONE
                    }),
                    Ask(Queries { name: "v4.example", qtype: Qtype::AAAA, fate: NODATA, ..ONE }),
                ],
            )],
            verdicts: &[("ok", 27)],
            findings: &[],
        },
        Scenario {
            name: "a name that has no address is told from one that does not exist",
            steps: &[Repeat(3, &[ask("mail.example", NODATA)])],
            verdicts: &[("ok", 3)],
            findings: &["~lookup_failed/no_such_record"],
        },
        Scenario {
            name: "a search that stops at a lone dot is the cluster's fault",
            steps: &[
                Given(kubernetes),
                Given(|facts, _| search_list(facts, ".")),
                Repeat(3, &[OUTSIDE_IN_THE_CLUSTER]),
            ],
            verdicts: &[("ok", 9)],
            findings: &["+lookup_failed/search_aborted"],
        },
        Scenario {
            name: "so is a search that stops at an empty reply, which is named",
            steps: &[
                Given(|facts, _| search_list(facts, "corp.test")),
                Repeat(3, &[OUTSIDE_IN_THE_CLUSTER, ask("example.com.corp.test", NODATA)]),
            ],
            verdicts: &[("ok", 12)],
            findings: &["+lookup_failed/search_aborted"],
        },
        Scenario {
            name: "a search that stops for no known reason is a notice",
            steps: &[KUBELETS_LIST, Repeat(3, &[OUTSIDE_IN_THE_CLUSTER])],
            verdicts: &[("ok", 9)],
            findings: &["~lookup_failed/search_aborted"],
        },
        Scenario {
            name: "a search whose end may have gone unseen is no finding",
            steps: &[
                KUBELETS_LIST,
                Repeat(3, &[OUTSIDE_IN_THE_CLUSTER]),
                Wait(100),
                Given(|facts, now| facts.losses.add(now, now)),
            ],
            verdicts: &[("ok", 9)],
            findings: &[],
        },
        Scenario {
            name: "a truncated reply that is never followed up is named",
            steps: &[Repeat(3, &[ask("big.example", Replied(build::truncated_reply))])],
            verdicts: &[("ok", 3)],
            findings: &["~lookup_failed/truncated_no_retry"],
        },
        Scenario {
            name: "a Service that is asked of the node's resolver is not its to know",
            steps: &[
                Given(|facts, _| resolv_conf(facts, VPC_RESOLVER)),
                Given(|facts, _| facts.settings.allowed = vec!["10.0.0.0/24".parse().unwrap()]),
                Repeat(3, &[Ask(Queries { fate: THE_ROOTS, ..direct(VPC_RESOLVER) })]),
            ],
            verdicts: &[("ok", 3)],
            findings: &["~lookup_failed/not_cluster_dns"],
        },
        Scenario {
            name: "a name in the usual domain is told the cluster's real one",
            steps: &[
                Given(|facts, _| {
                    whole_resolv_conf(
                        facts,
                        "nameserver 172.20.0.10\nsearch shop.svc.corp svc.corp",
                    )
                }),
                Repeat(3, &[ask("db.shop.svc.cluster.local", THE_ROOTS)]),
            ],
            verdicts: &[("ok", 3)],
            findings: &["~lookup_failed/wrong_cluster_domain"],
        },
        Scenario {
            name: "a search list for a domain that cluster DNS does not serve is a fault",
            steps: &[
                KUBELETS_LIST,
                Repeat(
                    3,
                    &[
                        ask("db.shop.svc.cluster.local", THE_ROOTS),
                        ask("db.svc.cluster.local", THE_ROOTS),
                        ask("db.cluster.local", THE_ROOTS),
                        ask("db", THE_ROOTS),
                    ],
                ),
            ],
            verdicts: &[("ok", 12)],
            findings: &["+lookup_failed/wrong_cluster_domain"],
        },
        Scenario {
            name: "a denial of AAAA that makes a client pass over an address is a fault",
            steps: &[
                Given(|facts, _| whole_resolv_conf(facts, "nameserver 172.20.0.10\nsearch corp")),
                Repeat(
                    3,
                    &[
                        ask("db.corp", ONE.fate),
                        Ask(Queries { name: "db.corp", qtype: Qtype::AAAA, fate: NXDOMAIN, ..ONE }),
                        ask("db", NXDOMAIN),
                        Ask(Queries { name: "db", qtype: Qtype::AAAA, fate: NXDOMAIN, ..ONE }),
                    ],
                ),
            ],
            verdicts: &[("ok", 12)],
            findings: &["+lookup_failed/mixed_denial"],
        },
    ];

    #[test]
    fn notices_about_many_workloads_leave_room_for_a_fault() {
        use crate::{
            facts::{Inside, PodId},
            testing::{rig::Rig, scenario::play},
        };

        let mut rig = Rig::default();
        let usual = "shop.svc.cluster.local svc.cluster.local cluster.local";
        for pod in 100..120 {
            let more = if pod == 119 { "." } else { "" };
            let mut inside = Inside { routes_v4: true, ..Inside::default() };
            inside.add_resolv_conf(&format!(
                "nameserver 172.20.0.10\nsearch {usual} {more}\noptions ndots:5"
            ));
            let facts = rig.engine.facts.pods.entry(PodId(pod)).or_default();
            facts.interface = format!("eni{pod}").into();
            facts.inside = Some(inside);
            let Repeat(_, walk) = OUTSIDE_IN_THE_CLUSTER else { unreachable!() };
            let from_this_pod = |step: &Step| match *step {
                Ask(queries) => Ask(Queries { pod, ..queries }),
                other => other,
            };
            play(&mut rig, &walk.iter().map(from_this_pod).collect::<Vec<_>>().repeat(3));
        }
        let news = rig.news();
        let count = |headline| news.iter().filter(|it| *it == headline).count();
        assert_eq!(count("~lookup_failed/search_aborted"), 16);
        assert_eq!(count("+lookup_failed/search_aborted"), 1);
    }
}
