// Refers to a lambda, so that a function which takes one is compiled once for all its callers.
#pragma once

template <class Result, class... Arguments>
class Callback {
  public:
    template <class Function>
    Callback(const Function& function)
        : function_(&function), call_([](const void* function, Arguments... arguments) -> Result {
              return (*static_cast<const Function*>(function))(arguments...);
          }) {}

    Result operator()(Arguments... arguments) const { return call_(function_, arguments...); }

  private:
    const void* function_;
    Result (*call_)(const void*, Arguments...);
};
