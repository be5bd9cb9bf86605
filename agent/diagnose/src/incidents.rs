//! Merges observations into incidents, so that one cause is one finding however many backends,
//! transports or nodes it touches.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use jiff::{SignedDuration, Timestamp};
use whydns_core::{
    correlate::Direction,
    observe::{
        Detour, FindingState, Observation, Outline, causes_of, is_sibling,
        rules::{BlockScope, Kind, Severity, Subject},
    },
    versions::Word,
};

use super::{analysis::Analysis, reader::Reader, survey::Sighted};

/// How many nodes are analysed of those that have observed the same thing. The others are taken to
/// have the same cause, so that the reading does not grow with the number of nodes.
const ANALYSED_NODES: usize = 8;

/// The most incidents that are compared with each other. The least severe of any more stay apart.
const MAX_COMPARED: usize = 1024;

/// A fault that comes back within this time is still the same incident.
const LULL: SignedDuration = SignedDuration::from_secs(60);

#[derive(Clone)]
pub struct Member<'a> {
    pub sighted: Sighted<'a>,
    /// It is `None` for one that was not analysed.
    pub analysis: Option<Rc<Analysis>>,
}

/// All the observations of one cause.
#[derive(Clone)]
pub struct Incident<'a> {
    /// The observation whose words stand for all. It is the hardest hit of those that say most.
    pub lead: &'a Observation,
    pub analysis: Rc<Analysis>,
    /// All of them, the lead included.
    pub members: Vec<Member<'a>>,
    /// The backends' nodes' observations of the same queries.
    pub counterparts: Vec<Sighted<'a>>,
}

/// Observations that agree in this have seen the same thing.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct SignalKey<'a> {
    state: FindingState,
    /// One node's notice must never hide another's fault.
    severity: Severity,
    kind: Word<Kind>,
    reason: Option<&'a str>,
    subject: Subject,
    variant: [&'static str; 3],
    scope: Option<BlockScope>,
    drop: (Option<bool>, Option<String>),
}

impl<'a> SignalKey<'a> {
    fn of(observation: &'a Observation) -> Self {
        let Observation { signal, impact, .. } = observation;
        let details = signal.details();
        Self {
            state: observation.state,
            severity: observation.severity,
            kind: signal.kind(),
            reason: signal.reason(),
            subject: signal.subject(impact),
            variant: variant_of(observation),
            scope: details.scope,
            drop: (details.direction.map(|it| it == Direction::Query), details.drop_reason),
        }
    }
}

fn variant_of(Observation { signal, impact, .. }: &Observation) -> [&'static str; 3] {
    [
        signal.variant(),
        impact.hints.excuse.map_or("", Into::into),
        impact.detour.as_ref().map_or("", Detour::variant),
    ]
}

/// Orders the hardest hit first. Queries that came from other nodes count only in a tie.
pub fn by_damage(observation: &Observation) -> impl Ord + use<> {
    let queries = observation.impact.queries;
    (
        observation.severity,
        Reverse((queries.saturating_sub(observation.impact.remote.queries), queries)),
    )
}

/// Orders those that are open first, and then by severity and by kind.
fn by_importance(observation: &Observation) -> impl Ord + use<> {
    (
        observation.state,
        observation.severity,
        observation.signal.kind(),
        observation.signal.reason().map(String::from),
    )
}

/// The incidents of these observations, with the most important first.
pub fn merge<'a>(observations: &[Sighted<'a>], reader: &Reader<'a>) -> Vec<Incident<'a>> {
    // Groups keep the order in which they appear, so that the result does not depend on any name.
    let mut places = BTreeMap::new();
    let mut groups = Vec::<Vec<Sighted<'a>>>::new();
    for sighted in observations {
        let place = *places.entry(SignalKey::of(sighted.observation)).or_insert(groups.len());
        groups.resize_with(groups.len().max(place + 1), Vec::new);
        groups[place].push(*sighted);
    }
    groups.sort_by_key(|group| by_importance(group[0].observation));

    let mut incidents = Vec::<Incident<'a>>::new();
    let episodes = groups.into_iter().flat_map(split_by_time);
    for incident in episodes.flat_map(|group| split_by_cause(group, reader)) {
        let same = incidents
            .iter_mut()
            .take(MAX_COMPARED)
            .find(|earlier| earlier.has_the_cause_of(&incident));
        match same {
            Some(earlier) => earlier.add(incident.members),
            None => incidents.push(incident),
        }
    }
    absorb_counterparts(&mut incidents);
    incidents.sort_by_key(|incident| by_importance(incident.lead));
    incidents
}

/// Parts faults that look the same, but of which one was over well before the next began.
fn split_by_time(mut group: Vec<Sighted<'_>>) -> Vec<Vec<Sighted<'_>>> {
    if group[0].observation.is_open() || !group[0].observation.is_fault() {
        return vec![group];
    }
    group.sort_by_key(|sighted| sighted.observation.impact.since);
    let mut episodes = Vec::<Vec<_>>::new();
    let mut ended = Timestamp::MIN;
    for sighted in group {
        let Observation { impact, time, .. } = sighted.observation;
        match episodes.last_mut() {
            Some(episode) if impact.since.duration_since(ended) <= LULL => episode.push(sighted),
            _ => episodes.push(vec![sighted]),
        }
        ended = ended.max(*time);
    }
    episodes
}

/// Analyses observations that look the same, and parts those that turn out to have different causes.
fn split_by_cause<'a>(mut group: Vec<Sighted<'a>>, reader: &Reader<'a>) -> Vec<Incident<'a>> {
    group.sort_by_key(|sighted| by_damage(sighted.observation));
    let mut incidents = Vec::<Incident<'a>>::new();
    let mut analysed = [0, 0];
    for sighted in group {
        let count = &mut analysed[usize::from(sighted.is_asked_about)];
        *count += 1;
        if *count > ANALYSED_NODES {
            let unexplained = incidents.iter().position(|it| it.analysis.culprit.is_none());
            incidents[unexplained.unwrap_or(0)].members.push(Member { sighted, analysis: None });
            continue;
        }
        let analysis = Rc::new(Analysis::of(sighted.observation, sighted.view.as_ref(), reader));
        let member = Member { sighted, analysis: Some(analysis.clone()) };
        match incidents.iter_mut().find(|incident| may_be_the_same(&incident.analysis, &analysis)) {
            Some(incident) => incident.add(vec![member]),
            None => incidents.push(Incident {
                lead: sighted.observation,
                analysis,
                members: vec![member],
                counterparts: Vec::new(),
            }),
        }
    }
    incidents
}

/// Whether nothing that is known about two observations tells their causes apart.
fn may_be_the_same(first: &Analysis, second: &Analysis) -> bool {
    first.culprit == second.culprit
        && first.loss.zip(second.loss).is_none_or(|(ours, theirs)| ours == theirs)
}

/// A counterpart is told as part of its clients' incident. It stays an incident of its own only if it is
/// more severe than that, or if it has hit other nodes too.
fn absorb_counterparts(incidents: &mut Vec<Incident<'_>>) {
    let mut absorbed = Vec::new();
    for at in 0..incidents.len() {
        let analyses = incidents[at].members.iter().filter_map(|member| member.analysis.as_ref());
        let ids: Vec<_> = analyses.filter_map(|analysis| analysis.counterpart.clone()).collect();
        if ids.is_empty() {
            continue;
        }
        for other in 0..incidents.len() {
            let theirs = &incidents[other];
            if other != at
                && !absorbed.contains(&at)
                && theirs.members.iter().any(|member| ids.contains(&member.sighted.observation.id))
                && theirs.nodes().len() == 1
                && theirs.lead.severity >= incidents[at].lead.severity
            {
                let sighted: Vec<_> = theirs.members.iter().map(|member| member.sighted).collect();
                incidents[at].counterparts.extend(sighted);
                absorbed.push(other);
            }
        }
    }
    let mut places = 0..;
    incidents.retain(|_| places.next().is_some_and(|at| !absorbed.contains(&at)));
}

impl<'a> Incident<'a> {
    pub fn observations(&self) -> impl Iterator<Item = &'a Observation> {
        self.members.iter().map(|member| member.sighted.observation)
    }

    /// The nodes that have it, with the hardest hit first.
    pub fn nodes(&self) -> Vec<&'a str> {
        let mut known = BTreeSet::new();
        self.observations()
            .filter_map(|it| it.impact.node.as_deref())
            .filter(|node| known.insert(*node))
            .collect()
    }

    fn add(&mut self, members: Vec<Member<'a>>) {
        self.members.extend(members);
        self.choose_lead();
    }

    fn choose_lead(&mut self) {
        self.members.sort_by_key(|member| by_damage(member.sighted.observation));
        let analysed = self
            .members
            .iter()
            .filter_map(|member| Some((member.sighted.observation, member.analysis.as_ref()?)));
        if let Some((lead, analysis)) = analysed.min_by_key(|(it, analysis)| {
            (it.severity, it.impact.queries == 0, analysis.loss.is_none())
        }) {
            self.lead = lead;
            self.analysis = analysis.clone();
        }
    }

    pub fn is_asked_about(&self) -> bool {
        self.members
            .iter()
            .map(|member| &member.sighted)
            .chain(&self.counterparts)
            .any(|it| it.is_asked_about)
    }

    /// Leaves out the observations that the question is not about, unless that would be all of them.
    pub fn narrow(&mut self) {
        if self
            .members
            .iter()
            .any(|member| member.sighted.is_asked_about && member.analysis.is_some())
        {
            self.members.retain(|member| member.sighted.is_asked_about);
            self.choose_lead();
        }
    }

    fn has_the_cause_of(&self, other: &Self) -> bool {
        let ours = &*self.analysis;
        let theirs = &*other.analysis;
        if self.lead.state != other.lead.state || !may_be_the_same(ours, theirs) {
            return false;
        }
        if ours.culprit.is_some() && self.lead.is_open() {
            return true;
        }
        if (&ours.kind, &ours.reason, self.lead.severity)
            != (&theirs.kind, &theirs.reason, other.lead.severity)
        {
            return false;
        }
        let first = self.outline();
        let second = other.outline();
        // The scope of a block only says which clients happened to ask a backend that is itself at fault.
        let is_one_backend = ours.loss.is_some()
            && ours.loss == theirs.loss
            && ours.kind != Kind::PathBlocked
            && ours.kind != Kind::LostInNetwork
            && first.backend == second.backend;

        let are_siblings =
            variant_of(self.lead) == variant_of(other.lead) && is_sibling(&first, &second);
        first.was_there_for(&second) && (is_one_backend || are_siblings)
    }

    /// The incident as it is compared with others.
    pub fn outline(&self) -> Outline<'_> {
        let mut outline = Outline {
            kind: self.analysis.kind.known(),
            reason: self.analysis.reason.as_deref(),
            scope: self.analysis.details.scope,
            drop: (self.analysis.details.direction, self.analysis.details.drop_reason.clone()),
            nodes: self.nodes(),
            ..Outline::of(self.lead)
        };
        for Observation { impact, time, .. } in self.observations() {
            outline.since = outline.since.min(impact.since);
            outline.until = outline.until.map(|until| until.max(*time));
            let hints = &mut outline.hints;
            hints.is_cluster_dns |= impact.hints.is_cluster_dns;
            hints.is_outside &= impact.hints.is_outside;
            hints.resolvers.extend(&impact.hints.resolvers);
            hints.feeds_cluster_dns |= impact.hints.feeds_cluster_dns;
            hints.is_relayed &= impact.hints.is_relayed;
            hints.is_of_the_node |= impact.hints.is_of_the_node;
        }
        Outline { told: outline.since, ..outline }
    }
}

/// For each incident, the position of the one that it is only a symptom of.
pub fn link(incidents: &[Incident<'_>]) -> Vec<Option<usize>> {
    let outlines: Vec<_> = incidents.iter().take(MAX_COMPARED).map(Incident::outline).collect();
    let mut causes = causes_of(&outlines);
    for at in 0..causes.len() {
        if causes[at].is_none() && !causes.contains(&Some(at)) {
            let named = named_by_its_nodes(&incidents[at], &incidents[..causes.len()]);
            causes[at] =
                named.map(|cause| causes[cause].unwrap_or(cause)).filter(|&cause| cause != at);
        }
    }
    // An incident whose own cause is confirmed is nobody's symptom.
    for (cause, incident) in causes.iter_mut().zip(incidents) {
        if incident.analysis.culprit.is_some() {
            *cause = None;
        }
    }
    causes.resize(incidents.len(), None);
    causes
}

/// The cause that every node of an incident has named for it, perhaps by a rule that this version lacks.
/// A cause that has resolved cannot stand for a symptom that has not.
fn named_by_its_nodes(symptom: &Incident<'_>, incidents: &[Incident<'_>]) -> Option<usize> {
    let named: BTreeSet<_> =
        symptom.observations().map(|it| it.caused_by.as_ref()).collect::<Option<_>>()?;
    let at = incidents.iter().position(|cause| {
        cause.observations().filter(|it| named.contains(&it.id)).count() == named.len()
    })?;
    let cause = incidents[at].lead;
    (cause.severity <= symptom.lead.severity && (cause.is_open() || !symptom.lead.is_open()))
        .then_some(at)
}
