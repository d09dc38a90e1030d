fn main() -> std::process::ExitCode {
    xce_apiserver::main()
}
