//! Splits a Corefile into server blocks and directives as CoreDNS does, and expands its imports.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The plugins of CoreDNS's own build, up to version 1.13.
pub const PLUGINS: &str = "acl any auto autopath azure bind bufsize cache cancel chaos clouddns debug dns64 dnssec dnstap \
    erratic errors etcd file forward geoip grpc grpc_server header health hosts https https3 import k8s_external kubernetes \
    loadbalance local log loop metadata minimal multisocket nomad nsid on pprof prometheus quic ready reload rewrite root \
    route53 secondary sign template timeouts tls trace transfer tsig view whoami";

/// How deep imports may nest.
const MAX_DEPTH: usize = 8;
/// The most imports that are followed for one Corefile.
const MAX_IMPORTS: usize = 4096;
/// How many words a Corefile may have, with all its imports.
const MAX_TOKENS: usize = 200_000;

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SyntaxError {
    /// The server block that begins on this line is never closed.
    UnclosedBlock(usize),
    /// This line has a `}` after a directive, with no `{` for it.
    StrayBrace(usize),
}

#[derive(Clone)]
pub struct Token {
    pub file: Arc<str>,
    pub line: usize,
    pub starts_a_line: bool,
    pub text: String,
}

/// One directive: its first line, and each line of its block.
pub struct Stanza<'a> {
    pub head: &'a [Token],
    pub options: Vec<&'a [Token]>,
}

#[derive(Default)]
pub struct Block<'a> {
    pub keys: Vec<&'a Token>,
    pub stanzas: Vec<Stanza<'a>>,
}

/// The files that a Corefile can refer to.
pub trait Files {
    /// The name and the text of each file that a glob matches. A relative one starts beside the Corefile.
    fn read(&self, pattern: &str) -> Vec<(String, String)>;
}

pub fn is_among(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|it| it == word)
}

pub fn is_a_plugin(word: &str) -> bool {
    is_among(PLUGINS, word)
}

/// The word in `list` that `word` is a slip for.
pub fn meant_among<'a>(list: &'a str, word: &str) -> Option<&'a str> {
    let word = word.to_lowercase();
    list.split_whitespace().find(|it| word.len() > 3 && strsim::damerau_levenshtein(it, &word) <= 1)
}

/// Whether a zone, without its final dot, is one of addresses. It may be written as a CIDR.
pub fn is_a_reverse_zone(zone: &str) -> bool {
    zone.ends_with(".arpa") || zone.contains('/')
}

/// Splits at white space. Double quotes keep a word together, and `#` starts a comment anywhere else.
pub fn tokens(text: &str, file: Arc<str>) -> Vec<Token> {
    let new = |line| Token { file: file.clone(), line, starts_a_line: true, text: String::new() };
    let mut tokens = Vec::<Token>::new();
    let mut current = None::<Token>;
    let mut line = 1;
    let mut is_quoted = false;
    let mut is_comment = false;
    let mut is_escaped = false;
    for character in text.trim_start_matches('\u{feff}').chars() {
        if is_quoted {
            if character == '"' && !is_escaped {
                is_quoted = false;
                tokens.extend(current.take());
            } else if let Some(token) = &mut current {
                token.text.push(character);
            }
            is_escaped = character == '\\' && !is_escaped;
        } else if character.is_whitespace() {
            is_comment &= character != '\n';
            tokens.extend(current.take());
        } else if character == '#' || is_comment {
            is_comment = true;
        } else if character == '"' && current.is_none() {
            is_quoted = true;
            current = Some(new(line));
        } else {
            current.get_or_insert(new(line)).text.push(character);
        }
        line += usize::from(character == '\n');
    }
    tokens.extend(current);
    for at in 1..tokens.len() {
        tokens[at].starts_a_line = tokens[at].line != tokens[at - 1].line;
    }
    tokens
}

/// Replaces each `import` by the snippet or the files that it names. Past a limit, the `import` stays.
pub fn with_imports(own: &[Token], files: &impl Files) -> Vec<Token> {
    let mut expansion = Expansion { main: own, files, imports: 0, all: Vec::new() };
    expansion.add(own, 0);
    expansion.all
}

struct Expansion<'a, F> {
    main: &'a [Token],
    files: &'a F,
    imports: usize,
    all: Vec<Token>,
}

impl<F: Files> Expansion<'_, F> {
    fn add(&mut self, part: &[Token], depth: usize) {
        for line in part.chunk_by(|_, next| !next.starts_a_line) {
            let may_import = depth < MAX_DEPTH && self.imports < MAX_IMPORTS;
            match line {
                _ if self.all.len() > MAX_TOKENS => return,
                [import, what] if import.text == "import" && may_import => {
                    self.imports += 1;
                    if let Some(body) = snippet(self.main, &what.text) {
                        self.add(body, depth + 1);
                        continue;
                    }
                    for (name, text) in self.files.read(&what.text) {
                        self.add(&tokens(&text, name.into()), depth + 1);
                    }
                }
                _ => self.all.extend_from_slice(line),
            }
        }
    }
}

/// The words between the braces of `(name) { … }`.
fn snippet<'a>(tokens: &'a [Token], name: &str) -> Option<&'a [Token]> {
    let key = format!("({name})");
    let body = tokens.get(tokens.iter().position(|token| token.text == key)? + 2..)?;
    let mut depth = 1;
    let end = body.iter().position(|token| {
        depth += i32::from(token.text == "{") - i32::from(token.text == "}");
        depth == 0
    });
    Some(&body[..end?])
}

/// The server blocks, up to the first thing that every build of CoreDNS refuses.
pub fn blocks(mut rest: &[Token]) -> (Vec<Block<'_>>, Option<SyntaxError>) {
    let mut blocks = Vec::new();
    let mut flaw = None;
    while !rest.is_empty() && flaw.is_none() {
        let mut block = Block::default();
        flaw = block.parse(&mut rest).err();
        blocks.push(block);
    }
    (blocks, flaw)
}

/// The zone and the port of a block's key, if that is for plain DNS.
pub fn address(key: &Token) -> Option<(String, u16)> {
    let key = key.text.trim_end_matches(',').trim_start_matches("dns://");
    if key.contains("://") || key.starts_with('(') {
        return None;
    }
    let (zone, port) = key.rsplit_once(':').unwrap_or((key, "53"));
    Some((if zone.is_empty() { ".".into() } else { zone.to_lowercase() }, port.parse().ok()?))
}

impl<'a> Block<'a> {
    /// Reads one block from the front of `rest`.
    fn parse(&mut self, rest: &mut &'a [Token]) -> Result<(), SyntaxError> {
        let first_line = rest[0].line;
        if rest[0].text == "import" {
            self.stanzas.push(Stanza::parse(rest)?);
            return Ok(());
        }
        while let [key, after @ ..] = *rest
            && key.text != "{"
        {
            *rest = after;
            self.keys.push(key);
            if !key.text.ends_with(',') && after.first().is_none_or(|next| next.starts_a_line) {
                break;
            }
        }
        let is_braced = rest.first().is_some_and(|token| token.text == "{");
        let ends_in_a_brace = rest.last().is_some_and(|token| token.text == "}");
        *rest = &rest[usize::from(is_braced)..];
        while let [next, after @ ..] = *rest {
            if next.text == "}" {
                *rest = after;
                return Ok(());
            }
            self.stanzas.push(Stanza::parse(rest)?);
        }
        // CoreDNS takes the brace that closes the last directive for that of the block too.
        if is_braced && !ends_in_a_brace {
            Err(SyntaxError::UnclosedBlock(first_line))
        } else {
            Ok(())
        }
    }
}

impl<'a> Stanza<'a> {
    /// Reads one directive, with its block if it has one, from the front of `rest`.
    fn parse(rest: &mut &'a [Token]) -> Result<Self, SyntaxError> {
        let mut depth = 0_usize;
        let mut length = 1;
        while let Some(token) = rest.get(length) {
            match token.text.as_str() {
                "{" => depth += 1,
                _ if depth == 0 && token.starts_a_line => break,
                "}" => depth = depth.checked_sub(1).ok_or(SyntaxError::StrayBrace(token.line))?,
                _ => {}
            }
            length += 1;
        }
        let (own, after) = rest.split_at(length);
        *rest = after;
        let opening = own.iter().skip(1).position(|token| token.text == "{").map(|at| at + 1);
        let (head, block) = own.split_at(opening.unwrap_or(own.len()));
        let inside = block.get(1..block.len().saturating_sub(1)).unwrap_or_default();
        Ok(Self { head, options: inside.chunk_by(|_, next| !next.starts_a_line).collect() })
    }

    pub fn plugin(&self) -> &'a str {
        &self.head[0].text
    }

    pub fn arguments(&self) -> Vec<&'a str> {
        texts(&self.head[1..])
    }

    /// The arguments of each line of its block that begins with `name`.
    pub fn option(&self, name: &str) -> Vec<Vec<&'a str>> {
        self.options
            .iter()
            .filter(|words| words[0].text == name)
            .map(|words| texts(&words[1..]))
            .collect()
    }
}

pub fn texts(tokens: &[Token]) -> Vec<&str> {
    tokens.iter().map(|token| token.text.as_str()).collect()
}
