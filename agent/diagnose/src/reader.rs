//! Reads the evidence, and notes a request for whatever is not there yet.

use std::{
    cell::{OnceCell, RefCell},
    collections::BTreeSet,
    mem::discriminant,
};

use whydns_core::{
    facts::ClientRef,
    history::{Arrivals, Claim, NamesReport, NodeReport, RecordedChange},
    probe::ProbeReport,
};

use crate::model::{
    AbsentAgents, AgentAnswer, ArrivalsKey, Clients, Diagnosis, DnsServiceState, Evidence,
    Inspected, Inspection, KubeletDns, LogKey, LogLine, NodeAudit, ObjectName, Question, Reading,
    ReportKey, Request, ScrapedMetrics, ServiceName, Topic, Trial, TrialReport, Unread,
    aws::{CloudPath, Crossing, Vpc},
    corefile::{Corefile, Review},
    kubernetes::{ApiObject, ObjectFilter, ObjectQuery, Pod, Scope, Trim},
};

/// The most reads of API objects for one question. This limit and the next ones keep the load on the API
/// server, the agents and the cloud from growing with the number of nodes or of findings.
const MAX_OBJECT_QUERIES: usize = 96;
/// The most times that one question asks an agent whether queries arrived.
const MAX_ARRIVALS: usize = 256;
/// The most names of Services that one question looks up.
const MAX_SERVICE_NAMES: usize = 16;
/// The most paths that one question examines in AWS.
const MAX_CLOUD_PATHS: usize = 8;
/// The most experiments of one command.
const MAX_TRIALS: usize = 400;

pub struct Reader<'a> {
    pub evidence: &'a Evidence,
    pub question: &'a Question,
    requests: RefCell<BTreeSet<Request>>,
    waits_anyway: bool,
    unread: RefCell<BTreeSet<Unread>>,
    dns_pods: OnceCell<Reading<Vec<Pod>>>,
}

impl<'a> Reader<'a> {
    pub fn new(evidence: &'a Evidence, question: &'a Question) -> Self {
        Self {
            evidence,
            question,
            requests: RefCell::default(),
            waits_anyway: false,
            unread: RefCell::default(),
            dns_pods: OnceCell::new(),
        }
    }

    pub fn into_requests(self) -> Vec<Request> {
        Vec::from_iter(self.requests.into_inner())
    }

    /// Why each thing that was wanted is missing. Agents' answers are left out, since coverage has those.
    pub fn not_checked(&self) -> Vec<String> {
        self.unread.borrow().iter().map(ToString::to_string).collect()
    }

    pub fn note_unread(&self, why: String) {
        self.unread.borrow_mut().insert(Unread::new(why));
    }

    /// Returns what was `found`, or else makes the `request`. `what` names the thing in a sentence.
    fn read<T>(
        &self,
        found: Option<&'a Reading<T>>,
        what: &str,
        request: Option<Request>,
    ) -> Reading<&'a T> {
        let reading = match found {
            Some(reading) => reading.as_ref().map_err(Unread::clone),
            None => {
                self.requests.borrow_mut().extend(request);
                Err(Unread::new(format!("whydns has not read {what}")))
            }
        };
        reading.inspect_err(|unread| _ = self.unread.borrow_mut().insert(unread.clone()))
    }

    fn read_agent<T>(&self, found: Option<&'a Reading<T>>, request: Request) -> Reading<&'a T> {
        let Some(reading) = found else {
            self.requests.borrow_mut().insert(request);
            return Err(Unread::new("it was not asked"));
        };
        reading.as_ref().map_err(Unread::clone)
    }

    /// The request, unless there are `limit` of its sort already, of which `done` have been answered.
    fn within(&self, request: Request, done: usize, limit: usize) -> Option<Request> {
        let waiting = self
            .requests
            .borrow()
            .iter()
            .filter(|it| discriminant(*it) == discriminant(&request))
            .count();
        (done + waiting < limit).then_some(request)
    }

    pub fn report(&self, node: &str, clients: Clients) -> Reading<&'a AgentAnswer<NodeReport>> {
        let key = ReportKey { node: node.into(), clients, waits_anyway: self.waits_anyway };
        self.read_agent(self.evidence.reports.0.get(&key), Request::Report(key))
    }

    /// A node's report, if some other question has had it read. This makes no request.
    pub fn report_at_hand(
        &self,
        node: &str,
        clients: Clients,
    ) -> Option<&'a AgentAnswer<NodeReport>> {
        self.evidence
            .reports
            .0
            .get(&ReportKey { node: node.into(), clients, waits_anyway: self.waits_anyway })?
            .as_ref()
            .ok()
    }

    pub fn names(&self, node: &str) -> Reading<&'a AgentAnswer<NamesReport>> {
        self.read_agent(self.evidence.names.0.get(node), Request::Names(node.into()))
    }

    pub fn audit(&self, node: &str) -> Reading<&'a NodeAudit> {
        self.read_agent(self.evidence.audits.0.get(node), Request::Audit(node.into()))
    }

    pub fn experiment(&self, node: &str) -> Reading<&'a AgentAnswer<ProbeReport>> {
        self.read_agent(
            self.evidence.experiments.0.get(node),
            Request::Experiment(node.into(), self.question.topic.clone()),
        )
    }

    pub fn trial(&self, trial: Trial) -> Reading<&'a TrialReport> {
        let readings = &self.evidence.trials.0;
        self.read(
            readings.get(&trial),
            "the result of every experiment",
            self.within(Request::Trial(trial), readings.len(), MAX_TRIALS),
        )
    }

    pub fn inspection(&self, inspection: Inspection) -> Reading<&'a Inspected> {
        self.read(
            self.evidence.inspections.0.get(&inspection),
            "every pod's settings",
            Some(Request::Inspection(inspection)),
        )
    }

    /// Has `answer` answer another question about the same time. What that wants, this one wants too.
    pub fn answer_to(&self, topic: Topic, answer: fn(&Reader<'_>) -> Diagnosis) -> Diagnosis {
        self.answer_by(topic, self.waits_anyway, answer)
    }

    /// The same from reports that have waited for the queries which were still open.
    pub fn complete_answer_to(
        &self,
        topic: Topic,
        answer: fn(&Reader<'_>) -> Diagnosis,
    ) -> Diagnosis {
        self.answer_by(topic, true, answer)
    }

    fn answer_by(
        &self,
        topic: Topic,
        waits_anyway: bool,
        answer: fn(&Reader<'_>) -> Diagnosis,
    ) -> Diagnosis {
        let question = Question { topic, ..self.question.clone() };
        let other = Reader { waits_anyway, ..Reader::new(self.evidence, &question) };
        let answer = answer(&other);
        self.requests.borrow_mut().extend(other.requests.into_inner());
        self.unread.borrow_mut().extend(other.unread.into_inner());
        answer
    }

    /// Whether anything has been requested that is not there yet.
    pub fn is_waiting(&self) -> bool {
        !self.requests.borrow().is_empty()
    }

    pub fn arrivals(&self, node: &str, claim: &Claim) -> Reading<&'a Arrivals> {
        let readings = &self.evidence.arrivals.0;
        let key = ArrivalsKey { node: node.into(), claim: claim.clone() };
        let found = readings.get(&key);
        self.read(
            found,
            "what arrived at the backend's node",
            self.within(Request::Arrivals(key), readings.len(), MAX_ARRIVALS),
        )
    }

    /// The objects of one kind that `filter` selects.
    pub fn list<T: ApiObject>(&self, scope: Scope, filter: ObjectFilter) -> Reading<Vec<T>> {
        let readings = &self.evidence.objects.0;
        let query = ObjectQuery { resource: T::RESOURCE.into(), scope, filter };
        let found = readings.get(&query);
        let request = self.within(
            Request::Objects(query, Trim::to::<T>()),
            readings.len(),
            MAX_OBJECT_QUERIES,
        );
        let plural = T::RESOURCE.rsplit('/').next().unwrap_or_default();
        let objects = self.read(found, &format!("the {plural}"), request)?;
        objects
            .iter()
            .map(T::deserialize)
            .collect::<Result<_, _>>()
            .map_err(|error| Unread::new(format!("the {plural} are not understood: {error}")))
    }

    /// The object of this name, if it exists.
    pub fn get<T: ApiObject>(&self, scope: Scope, name: &str) -> Reading<Option<T>> {
        Ok(self.list(scope, ObjectFilter::Get(name.into()))?.pop())
    }

    /// The pod that a client is, if it is one that still exists.
    pub fn pod_of(&self, client: &ClientRef) -> Reading<Option<Pod>> {
        let Some((namespace, name)) = client.namespace.as_deref().zip(client.pod.as_deref()) else {
            return Ok(None);
        };
        self.get(Scope::Namespace(namespace.into()), name)
    }

    /// The pods of cluster DNS, apart from those that are being deleted.
    pub fn dns_pods(&self) -> Reading<&[Pod]> {
        let pods = self.dns_pods.get_or_init(|| {
            let mut pods: Vec<Pod> = self.list(Scope::ClusterDns, ObjectFilter::DnsPods)?;
            pods.retain(|pod| pod.metadata.deletion_timestamp.is_none());
            Ok(pods)
        });
        pods.as_deref().map_err(Unread::clone)
    }

    pub fn dns_service(&self) -> Reading<&'a DnsServiceState> {
        self.read(self.evidence.dns_service.as_ref(), "the DNS Service", Some(Request::DnsService))
    }

    pub fn corefile(&self, map: ObjectName) -> Reading<&'a Option<Corefile>> {
        self.read(self.evidence.corefiles.0.get(&map), "the Corefile", Some(Request::Corefile(map)))
    }

    pub fn review(&self, map: ObjectName) -> Reading<&'a Option<Review>> {
        self.read(self.evidence.reviews.0.get(&map), "the Corefile", Some(Request::Review(map)))
    }

    pub fn kubelet(&self, node: &str) -> Reading<&'a KubeletDns> {
        self.read(
            self.evidence.kubelets.0.get(node),
            "the kubelets' settings",
            Some(Request::Kubelet(node.into())),
        )
    }

    pub fn vpc(&self, node: &str) -> Reading<&'a Vpc> {
        self.read(self.evidence.vpcs.0.get(node), "the VPC", Some(Request::Vpc(node.into())))
    }

    pub fn log(&self, key: LogKey) -> Reading<&'a Vec<LogLine>> {
        self.read(self.evidence.logs.0.get(&key), "the DNS pods' logs", Some(Request::Log(key)))
    }

    /// The Service that a pod in `namespace` meant by `name`, if it meant one.
    pub fn service_name(&self, namespace: &str, name: &str) -> Reading<Option<&'a ServiceName>> {
        if ServiceName::labels_of(name).is_none() {
            return Ok(None);
        }
        let readings = &self.evidence.service_names.0;
        let key = ObjectName { namespace: namespace.into(), name: name.into() };
        let found = readings.get(&key);
        let request = self.within(Request::ServiceName(key), readings.len(), MAX_SERVICE_NAMES);
        self.read(found, "the Services", request).map(Option::as_ref)
    }

    /// AWS's rules for a path. They are requested only if the question allows that.
    pub fn cloud_path(&self, crossing: Crossing) -> Option<&'a CloudPath> {
        let readings = &self.evidence.cloud_paths.0;
        let found = readings.get(&crossing);
        if found.is_none() && !self.question.may_ask_aws {
            return None;
        }
        self.read(
            found,
            "AWS's rules",
            self.within(Request::CloudPath(crossing), readings.len(), MAX_CLOUD_PATHS),
        )
        .ok()
    }

    pub fn missing_agents(&self) -> Reading<&'a Vec<AbsentAgents>> {
        self.read(
            self.evidence.missing_agents.as_ref(),
            "the agents' DaemonSet",
            Some(Request::MissingAgents),
        )
    }

    pub fn metrics(&self) -> Reading<&'a ScrapedMetrics> {
        self.read(self.evidence.metrics.as_ref(), "Prometheus", Some(Request::Metrics))
    }

    pub fn changes(&self) -> Option<&'a [Reading<Vec<RecordedChange>>]> {
        if self.evidence.changes.is_none() {
            self.requests.borrow_mut().insert(Request::Changes);
        }
        self.evidence.changes.as_deref()
    }
}
